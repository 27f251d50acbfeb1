// Divides a host's cores among the workers that are computing. See `kernels/cores.py`.
#pragma once

#include <time.h>

#include <algorithm>

#include "abi.h"
#include "numbers.h"

namespace baton {

class CoreShare {
 public:
  explicit CoreShare(int max_threads) : max_threads_(max_threads), num_threads_(max_threads) {}

  void join(const CoreTable& table) { table_ = table; }

  // Marks this worker as busy, and returns its thread count. Cheap enough to call after every task.
  int claim() {
    if (!table_.busy_until_ns) return num_threads_;
    const int64_t now = now_ns();
    if (now < next_check_ns_) return num_threads_;
    next_check_ns_ = now + kCheckIntervalNs;
    mark_busy_until(now + kLeaseNs);
    int num_busy = 1, num_before = 0;
    for (int slot = 0; slot < table_.num_slots; ++slot) {
      const int64_t left = __atomic_load_n(table_.busy_until_ns + slot, __ATOMIC_RELAXED) - now;
      if (slot == table_.slot || left <= 0 || left > kStaleNs) continue;
      ++num_busy;
      num_before += slot < table_.slot;
    }
    const int share = Range{0, table_.num_cores}.share(num_before, num_busy).size();
    return num_threads_ = std::clamp(share, table_.min_threads, max_threads_);
  }

  // Frees this worker's cores after `linger_ns`, unless it claims them again by then.
  void release(int64_t linger_ns) {
    if (table_.busy_until_ns) mark_busy_until(now_ns() + linger_ns);
    next_check_ns_ = 0;
  }

 private:
  static constexpr int64_t kCheckIntervalNs = 100'000;
  static constexpr int64_t kLeaseNs = 100'000'000;  // Frees a dead or frozen worker's cores.
  static constexpr int64_t kStaleNs = 2'000'000'000;  // A deadline further off predates a reboot.

  static int64_t now_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
  }

  void mark_busy_until(int64_t time_ns) {
    __atomic_store_n(table_.busy_until_ns + table_.slot, time_ns, __ATOMIC_RELAXED);
  }

  const int max_threads_;
  int num_threads_;
  CoreTable table_ = {};
  int64_t next_check_ns_ = 0;
};

}  // namespace baton
