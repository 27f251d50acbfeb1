// A machine's limits on two threads: prints GB/s read, fp32 GFLOP/s, and int8 GOP/s.
// It is built for the host with the kernels' own vector operations, on registers alone.
#include <sys/mman.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <thread>
#include <tuple>

#include "tile.h"

using namespace baton;

namespace {

// The best of several runs, in thousands of millions a second. Each thread does `count` things.
template <class Work>
double best_rate(double count, Work work) {
  double best = 0;
  for (int run = 0; run < 40; ++run) {
    const auto began = std::chrono::steady_clock::now();
    std::thread other(work, 1);
    work(0);
    other.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    best = std::max(best, 2 * count / took.count() / 1e9);
  }
  return best;
}

// Hides a value from the optimizer.
template <class Value>
void keep(Value& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

// Each sum is a variable of its own, since GCC would store an array's elements at every step.
template <class Value, class Step>
double arithmetic_rate(int products_per_step, Step step) {
  constexpr int kSteps = 3'000'000, kChains = 2 * kTileRows;
  const auto work = [&](auto... sums) {
    Value operand = {};
    for (int i = 0; i < kSteps; ++i) ((keep(operand), sums = step(operand, operand, sums)), ...);
    (keep(sums), ...);
  };
  return best_rate(2.0 * products_per_step * kSteps * kChains,
                   [&](int) { std::apply(work, std::array<Value, kChains>{}); });
}

}  // namespace

int main() {
  constexpr size_t kStream = 16 << 20, kStreams = 4, kBytes = 2 * kStreams * kStream * 4;
  auto* memory = static_cast<float*>(std::aligned_alloc(2 << 20, kBytes));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  const double reads = best_rate(kBytes / 2, [&](int thread) {
    for (size_t at = 0; at < kStream; at += 16) {  // One load takes a whole cache line.
      unrolled<kStreams, 1>([&](int stream, int) {
        const float* from = memory + (thread * kStreams + stream) * kStream + at;
        __builtin_prefetch(from + 256);
        Vec line = load(from);
        keep(line);
      });
    }
  });
  const double floats =
      arithmetic_rate<Vec>(kLanes, [](auto... all) { return baton::fma(all...); });
  const double bytes = arithmetic_rate<Ints>(4 * kLanes, [](auto... all) { return dot(all...); });
  std::printf("%f %f %f\n", reads, floats, bytes);
}
