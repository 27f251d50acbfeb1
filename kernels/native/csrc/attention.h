// Causal attention over paged KV, for a tile of queries that share a KV head.
//
// Keys and values are always read as stored, the current token's too. Positions that a query may
// not see get a weight of exactly 0, so its result does not depend on its neighbours in the tile.
#pragma once

#include <limits>

#include "kv_view.h"
#include "tile.h"

namespace baton {

// `scores` has room for `length` rounded up to a pair.
template <int NumQueries, class T>
[[gnu::noinline]] void score_keys(const KvView<T>& kv, Rows queries, int length, Rows scores) {
  const ptrdiff_t stride = kv.block_size;
  for (int position = 0; position < length; position += kPairWidth) {
    const T* low = kv.key(position);
    const T* high = position + kLanes < length ? kv.key(position + kLanes) : low;
    // Blocks are scattered, so the processor cannot guess what comes next.
    const T* next_keys = kv.key(std::min(position + kPairWidth, length - 1) / kLanes * kLanes);
    const T* values = kv.value(position);
    Tile<NumQueries> tile;
    tile.accumulate(queries, kv.head_dim, [&](ptrdiff_t d, int) {
      __builtin_prefetch(next_keys + d * stride);
      __builtin_prefetch(values + d * std::min(kPairWidth, 16), 0, 2);
      return Pair{load(low + d * stride), load(high + d * stride)};
    });
    tile.for_each([&](int query, int, Pair sums) { store(scores[query] + position, sums); });
  }
}

// Turns the first `visible` scores into weights and the rest into zeros. Returns their sum.
inline float exponentiate(float* scores, int visible, int length) {
  const int padded = round_up(length, kLanes);
  std::fill(scores + visible, scores + padded, -std::numeric_limits<float>::infinity());
  Vec largest = load(scores);
  for (int at = kLanes; at < padded; at += kLanes) largest = max(largest, load(scores + at));
  const float peak = largest_lane(largest);
  Vec total = {};
  for (int at = 0; at < padded; at += kLanes) {
    const Vec weights = exp(load(scores + at) - peak);
    store(scores + at, weights);
    total += weights;
  }
  return sum_of_lanes(total);
}

// `out` has room for `head_dim` rounded up to a pair. Lanes past `head_dim` hold nothing of use.
template <int NumQueries, class T>
[[gnu::noinline]] void weigh_values(const KvView<T>& kv, Rows weights, int length, Rows out) {
  const ptrdiff_t stride = kv.head_dim;
  for (int d = 0; d < kv.head_dim; d += kPairWidth) {
    const int to_high = d + kLanes < kv.head_dim ? kLanes : 0;
    Tile<NumQueries> tile;
    for (int position = 0; position < length; position += kv.block_size) {
      const T* values = kv.value(position) + d;
      const int depth = std::min(kv.block_size, length - position);
      tile.accumulate(weights.from(0, position), depth, [&](ptrdiff_t k, int) {
        return Pair{load(values + k * stride), load(values + k * stride + to_high)};
      });
    }
    tile.for_each([&](int query, int, Pair sums) { store(out[query] + d, sums); });
  }
}

struct Query {
  const float* vector;
  float* result;
  int visible;  // The positions that it attends to, counting its own.
};

constexpr size_t attention_scratch_size(int head_dim, int length) {
  return size_t(kTileRows) * (round_up(head_dim, kPairWidth) + round_up(length, kPairWidth));
}

// `queries` are in order of position, and at most `kTileRows`.
template <class T>
void attend(const KvView<T>& kv, const Query* queries, int num_queries, float* scratch) {
  const int length = queries[num_queries - 1].visible;
  const Rows vectors = {scratch, round_up(kv.head_dim, kPairWidth)};
  const Rows scores = {vectors[kTileRows], round_up(length, kPairWidth)};
  const float scale = 1 / std::sqrt(float(kv.head_dim));
  float totals[kTileRows];

  for (int q = 0; q < num_queries; ++q) {
    for (int d = 0; d < kv.head_dim; ++d) vectors[q][d] = queries[q].vector[d] * scale;
  }
  with_height(num_queries, [&]<int Height>() { score_keys<Height>(kv, vectors, length, scores); });
  for (int q = 0; q < num_queries; ++q) {
    totals[q] = exponentiate(scores[q], queries[q].visible, length);
  }
  with_height(num_queries,
              [&]<int Height>() { weigh_values<Height>(kv, scores, length, vectors); });
  for (int q = 0; q < num_queries; ++q) {
    for (int d = 0; d < kv.head_dim; ++d) queries[q].result[d] = vectors[q][d] / totals[q];
  }
}

}  // namespace baton
