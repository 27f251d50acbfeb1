// Samples a token from one row of logits. It follows `kernels/sampling.py`, but never sorts.
#pragma once

#include <limits>
#include <span>

#include "float_panels.h"

namespace baton {

inline constexpr int kNoToken = -1;
inline constexpr int kSamplerRun = 256;  // Rows are padded to a multiple of it.
inline constexpr float kLowest = -std::numeric_limits<float>::infinity();

// Sums `term` over a multiple of `kSamplerRun` values. Four accumulators hide the add latency.
template <class Term>
inline float sum_over(std::span<const float> values, Term term) {
  Vec sums[4] = {};
  for (size_t at = 0; at < values.size(); at += 4 * kLanes) {
    unrolled<4, 1>([&](int i, int) { sums[i] += term(load(&values[at + i * kLanes])); });
  }
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Maps a float's bits to an integer that sorts like the float. It is its own inverse.
inline int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// Bisects for the threshold in [low, high] that keeps the fewest values whose `worth` reaches
// `goal`. Worth is 1 for top-k, and the weight for top-p. `total` is the worth of all from `low`
// up.
template <class Worth>
float find_floor(std::span<const float> values, float low, float high, float total, float goal,
                 Worth worth) {
  int64_t kept = ordered(bit_cast<int32_t>(low)), lost = ordered(bit_cast<int32_t>(high)) + 1;
  float worth_kept = total, worth_lost = 0;
  // Stop early once only one value lies between the bounds.
  while (lost - kept > 1 && worth_kept - worth_lost >= 2 * worth(broadcast(low))[0]) {
    const int32_t middle = int32_t((kept + lost) >> 1);
    const float floor = bit_cast<float>(ordered(middle));
    const float sum = sum_over(values, [&](Vec v) { return v >= floor ? worth(v) : Vec{}; });
    if (sum >= goal) {
      kept = middle, low = floor, worth_kept = sum;
    } else {
      lost = middle, worth_lost = sum;
    }
  }
  return low;
}

// Copies to `to` each vector that has a weight of at least `floor`, and pads to whole runs.
inline std::span<const float> shortlist(std::span<const float> weights, float floor, float* to) {
  int count = 0;
  for (size_t at = 0; at < weights.size(); at += kLanes) {
    store(to + count, load(&weights[at]));
    count += largest_lane(load(&weights[at])) >= floor ? kLanes : 0;
  }
  std::fill(to + count, to + round_up(count, kSamplerRun), 0);
  return {to, size_t(round_up(count, kSamplerRun))};
}

// Inverse-CDF sampling over the weights of at least `floor`: finds the run, and then the token.
inline int pick(std::span<const float> weights, float floor, double fraction) {
  const auto weight_of_run = [&](size_t at) {
    return sum_over(weights.subspan(at, kSamplerRun),
                    [&](Vec v) { return v >= floor ? v : Vec{}; });
  };
  double total = 0, before = 0;
  for (size_t at = 0; at < weights.size(); at += kSamplerRun) total += weight_of_run(at);
  if (!(total > 0)) return kNoToken;  // The search below would run off the row.
  const double point = std::min(fraction, 1 - 0x1p-52) * total;
  size_t at = 0;
  for (float weight; before + (weight = weight_of_run(at)) <= point; at += kSamplerRun)
    before += weight;
  int token = kNoToken;
  for (const size_t end = at + kSamplerRun; at < end && before <= point; ++at) {
    if (weights[at] > 0 && weights[at] >= floor) token = int(at), before += weights[at];
  }
  return token;
}

// Returns `kNoToken` if the logits are not finite. `row` holds them, padded with `kLowest`, and is
// overwritten. `spare` is scratch memory of the same length.
inline int sample_row(std::span<float> row, const RowSampling& params, float* spare) {
  Vec largest = broadcast(kLowest);
  const float num_nans = sum_over(row, [&](Vec v) {
    largest = max(largest, v);
    return v != v ? broadcast(1) : Vec{};
  });
  const float best = largest_lane(largest);
  if (num_nans > 0 || !std::isfinite(best)) return kNoToken;
  if (params.temperature == 0) return int(std::find(row.begin(), row.end(), best) - row.begin());

  // This bound avoids subnormal numbers, which are slow. Tokens below it could never be sampled.
  float least = best - 60 * params.temperature;
  if (params.top_k > 0) {
    const auto one = [](Vec) { return broadcast(1); };
    least = find_floor(row, least, best, float(row.size()), float(params.top_k), one);
  }
  const float sharpness = 1 / params.temperature;
  for (size_t at = 0; at < row.size(); at += kLanes) {
    const Vec logits = load(&row[at]);
    store(&row[at],
          logits >= least ? exp(max((logits - best) * sharpness, broadcast(-60))) : Vec{});
  }

  float floor = params.min_p;  // The likeliest token has a weight of 1.
  if (params.top_p < 1) {
    const auto itself = [](Vec weights) { return weights; };
    const float total = sum_over(row, itself);
    // Tokens lighter than `light` together weigh less than 1 - top_p, so the search skips them.
    const float light = std::min(1.0f, (1 - params.top_p) * total / row.size());
    const auto heavy = shortlist(row, light, spare);
    floor = std::max(floor, find_floor(heavy, light, 1, total, params.top_p * total, itself));
  }
  return pick(row, floor, params.fraction);
}

}  // namespace baton
