// Runs numbered tasks on a fixed set of threads, the caller's among them.
//
// Each thread starts on a stretch of tasks of its own, so that it can fetch ahead and keeps its
// rows in its own cache. Workers share cores with other processes, so there is no barrier: a thread
// that is done claims others' tasks, and the caller waits only for tasks that were claimed. A
// thread that has lost its core costs at most the task that it holds.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "numbers.h"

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
  explicit ThreadPool(int num_threads) : stretches_(num_threads) {
    helpers_.reserve(num_threads);  // Growing could throw with threads already running.
    try {
      for (int thread = 1; thread < num_threads; ++thread) {
        helpers_.emplace_back([this, thread] { help(thread); });
      }
    } catch (const std::system_error&) {
      // The system allows no more threads. The others claim their stretches.
    }
  }

  ~ThreadPool() {
    stopping_ = true;
    work_.notify();
    for (std::thread& helper : helpers_) helper.join();
  }

  int size() const { return int(stretches_.size()); }

  // Calls `body(task, thread)` for each task below `num_tasks`. `body` must not throw.
  template <class Body>
  void run(int num_tasks, const Body& body) {
    if (num_tasks <= 1 || helpers_.empty()) {
      for (int task = 0; task < num_tasks; ++task) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    };
    unfinished_ = num_tasks;
    for (int thread = 0; thread < size(); ++thread) {
      const Range tasks = Range{0, num_tasks}.share(thread, size());
      stretches_[thread].end = tasks.end;
      stretches_[thread].unclaimed.store(tasks.size(), std::memory_order_release);
    }
    ++num_jobs_;
    work_.notify();
    claim_tasks(0);
    done_.wait([this] { return unfinished_ == 0; });
  }

 private:
  struct alignas(64) Stretch {
    std::atomic<int> unclaimed = 0;
    int end = 0;
  };

  void help(int thread) {
    for (uint64_t seen = 0; !stopping_;) {
      work_.wait([&] { return num_jobs_ != seen || stopping_; });
      seen = num_jobs_;
      claim_tasks(thread);
    }
  }

  // The job's fields are read only under a claim, and `run` cannot return while one is held.
  void claim_tasks(int thread) {
    for (int turn = 0; turn < size(); ++turn) {
      Stretch& stretch = stretches_[(thread + turn) % size()];
      int num_done = 0;
      for (int left = stretch.unclaimed; left > 0;) {
        if (!stretch.unclaimed.compare_exchange_weak(left, left - 1)) continue;
        call_(body_, stretch.end - left, thread);
        ++num_done;
        left = stretch.unclaimed;
      }
      if (num_done && (unfinished_ -= num_done) == 0) done_.notify();
    }
  }

  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::vector<Stretch> stretches_;
  std::atomic<uint64_t> num_jobs_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> unfinished_ = 0;
  Signal work_, done_;
  std::vector<std::thread> helpers_;
};

template <class Body>
void each_row(ThreadPool& threads, int num_rows, Body body) {
  constexpr int kRows = 8;  // Fewer are not worth handing to another thread.
  threads.run(ceil_div(num_rows, kRows), [&](int task, int) {
    for (int row = task * kRows; row < std::min(num_rows, (task + 1) * kRows); ++row) body(row);
  });
}

}  // namespace baton
