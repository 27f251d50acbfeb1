// Runs numbered tasks on a fixed set of threads, the caller's among them.
//
// Workers share cores with other processes, so there is no barrier: threads claim tasks one by
// one, and the caller waits only for tasks that were claimed. A thread that has lost its core
// costs at most the task that it holds.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace baton {

// Waits by spinning for about the gap between two stages, and then by sleeping.
class Signal {
 public:
  template <class Condition>
  void wait(Condition holds) {
    const auto give_up = std::chrono::steady_clock::now() + kSpin;
    while (std::chrono::steady_clock::now() < give_up) {
      if (holds()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  // Call after making the condition true.
  void notify() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  static constexpr std::chrono::microseconds kSpin{100};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

class ThreadPool {
 public:
  explicit ThreadPool(int num_threads) {
    try {
      for (int thread = 1; thread < num_threads; ++thread) {
        helpers_.emplace_back([this, thread] { help(thread); });
      }
    } catch (const std::system_error&) {
      // The system allows no more threads. Results do not depend on how many there are.
    }
  }

  ~ThreadPool() {
    stopping_ = true;
    work_.notify();
    for (std::thread& helper : helpers_) helper.join();
  }

  int size() const { return int(helpers_.size()) + 1; }

  // Calls `body(task, thread)` for each task below `num_tasks`. `body` must not throw.
  template <class Body>
  void run(int num_tasks, const Body& body) {
    if (num_tasks == 1 || helpers_.empty()) {
      for (int task = 0; task < num_tasks; ++task) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    };
    num_tasks_ = num_tasks;
    unfinished_ = num_tasks;
    unclaimed_ = num_tasks;
    work_.notify();
    claim_tasks(0);
    done_.wait([this] { return unfinished_ == 0; });
  }

 private:
  void help(int thread) {
    while (!stopping_) {
      work_.wait([this] { return unclaimed_ > 0 || stopping_; });
      claim_tasks(thread);
    }
  }

  // The job's fields are read only under a claim, and `run` cannot return while one is held.
  void claim_tasks(int thread) {
    for (int left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(body_, num_tasks_ - left, thread);
      if (--unfinished_ == 0) done_.notify();
      left = unclaimed_;
    }
  }

  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  int num_tasks_ = 0;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  Signal work_, done_;
  std::vector<std::thread> helpers_;
};

}  // namespace baton
