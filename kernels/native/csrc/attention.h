// Attention over one segment of paged KV, for a tile of queries that share a KV head.
//
// Keys and values are always read from the cache, including the current token's. Masked positions
// get a weight of exactly 0, so a query's result does not depend on the others in its tile.
#pragma once

#include <limits>

#include "tile.h"

namespace baton {

// An aligned run of this many positions never crosses a block.
inline constexpr int kKeyRun = 16;

// One KV head of one layer of one sequence, addressed by position.
template <class T>
class KvView {
 public:
  KvView(const KvPool& pool, const KvLayer& layer, const int32_t* block_table, int kv_head)
      : block_size(pool.block_size),
        head_dim(layer.head_dim),
        table_(block_table),
        half_(ptrdiff_t(block_size) * head_dim),
        block_stride_(pool.block_bytes / sizeof(T)),
        head_(reinterpret_cast<T*>(pool.blocks + layer.offset_bytes) + 2 * half_ * kv_head) {}

  // A key's elements are `block_size` apart, so that one load takes neighbouring positions.
  T* key(int position) const { return block(position) + position % block_size; }
  T* value(int position) const {
    return block(position) + half_ + position % block_size * head_dim;
  }

  // What `T` cannot hold makes the key NaN and the value zero. See `StoreKv` in kernels/ops.py.
  void write(int position, const float* new_key, const float* new_value) const {
    T *to_key = key(position), *to_value = value(position);
    int num_held = 0;
    for (int d = 0; d < head_dim; ++d) {
      num_held += can_hold<T>(new_key[d]) + can_hold<T>(new_value[d]);
    }
    const bool is_held = num_held == 2 * head_dim;
    for (int d = 0; d < head_dim; ++d) {
      to_key[d * block_size] = narrow<T>(is_held ? new_key[d] : NAN);
      to_value[d] = narrow<T>(is_held ? new_value[d] : 0);
    }
  }

  const int block_size, head_dim;

 private:
  T* block(int position) const { return head_ + table_[position / block_size] * block_stride_; }

  const int32_t* table_;
  const ptrdiff_t half_, block_stride_;
  T* head_;
};

// Contexts are always split at multiples of this, so the thread count never changes a sum.
inline constexpr int kSegment = 256;

// Online-softmax state: a weighted sum of values, not yet divided by the weights' total.
struct PartialAttention {
  float* row;  // `size` floats: the sum, padded to whole pairs, then `peak` and `total`.
  int size;

  static int size_for(int head_dim) { return round_up(head_dim, kPairWidth) + 2; }
  float& peak() const { return row[size - 2]; }  // The weights are e^(score - peak).
  float& total() const { return row[size - 1]; }

  void merge(PartialAttention later) const {
    const float highest = std::max(peak(), later.peak());
    const Vec factors = exp(Vec{peak() - highest, later.peak() - highest});
    const float ours = factors[0], theirs = factors[1];
    for (int d = 0; d < size - 2; d += kLanes) {
      store(row + d, fma(load(later.row + d), broadcast(theirs), load(row + d) * ours));
    }
    total() = total() * ours + later.total() * theirs;
    peak() = highest;
  }

  // Adds a score whose value is zero.
  void add_sink(float score) const {
    const float highest = std::max(peak(), score);
    const Vec factors = exp(Vec{peak() - highest, score - highest});
    for (int d = 0; d < size - 2; d += kLanes) store(row + d, load(row + d) * factors[0]);
    total() = total() * factors[0] + factors[1];
    peak() = highest;
  }
};

// The tile's width in pairs: a few queries leave registers for more.
constexpr int pairs_for(int num_queries) { return 2 * num_queries <= kTileRows ? 2 : 1; }

// How many positions ahead to prefetch. Blocks are scattered, so the hardware cannot predict them.
inline constexpr int kLead = 32;

// The address to prefetch: keys, or past the segment's end, the values that are read next.
template <class T>
const T* read_after(const KvView<T>& kv, Range positions, int position) {
  if (position < positions.end) return kv.key(position);
  const int beyond = (position - positions.end) / kKeyRun * kKeyRun;
  return kv.value(std::min(positions.begin + beyond, positions.end - 1));
}

template <int NumQueries, class T>
[[gnu::noinline]] void score_keys(const KvView<T>& kv, Rows queries, Range positions, Rows scores) {
  constexpr int kPairs = pairs_for(NumQueries);
  const ptrdiff_t stride = kv.block_size;
  const int last = (positions.end - 1) / kLanes * kLanes;  // Later loads repeat this last vector.
  for (int position = positions.begin; position < positions.end; position += kPairs * kPairWidth) {
    const T* keys[kPairs][2];
    const T* later[kPairs];
    unrolled<kPairs, 2>([&](int pair, int half) {
      const int first = position + pair * kPairWidth;
      keys[pair][half] = kv.key(std::min(first + half * kLanes, last));
      later[pair] = read_after(kv, positions, first + kLead);
    });
    Tile<NumQueries, kPairs> tile;
    tile.accumulate(queries, kv.head_dim, [&](ptrdiff_t d, int pair) {
      __builtin_prefetch(later[pair] + d * stride);
      return Pair{load(keys[pair][0] + d * stride), load(keys[pair][1] + d * stride)};
    });
    tile.for_each([&](int query, int pair, Pair sums) {
      store(scores[query] + position - positions.begin + pair * kPairWidth, sums);
    });
  }
}

// Turns the `visible` scores into weights and the rest into zeros.
inline void exponentiate(float* scores, Range visible, int length, PartialAttention out) {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  const int padded = round_up(length, kPairWidth);
  std::fill(scores, scores + visible.begin, kMasked);
  std::fill(scores + visible.end, scores + padded, kMasked);
  Vec largest = load(scores);
  for (int at = 0; at < padded; at += kPairWidth) {
    largest = max(largest, max(load(scores + at), load(scores + at + kLanes)));
  }
  const float peak = largest_lane(largest);
  Vec total = {};
  for (int at = 0; at < padded; at += kLanes) {
    const Vec weights = exp(load(scores + at) - peak);
    store(scores + at, weights);
    total += weights;
  }
  out.peak() = peak;
  out.total() = sum_of_lanes(total);
}

// Elements of `out` past `head_dim` are garbage.
template <int NumQueries, int NumPairs, class T>
[[gnu::noinline]] void weigh_values(const KvView<T>& kv, Rows weights, Range positions, int d,
                                    Rows out) {
  const ptrdiff_t stride = kv.head_dim;
  const int to_high = d + (2 * NumPairs - 1) * kLanes < kv.head_dim ? kLanes : 0;
  Tile<NumQueries, NumPairs> tile;
  for (int position = positions.begin; position < positions.end; position += kKeyRun) {
    const T* values = kv.value(position) + d;
    const T* later =
        kv.value(std::min(position + kLead, positions.end - 1) / kKeyRun * kKeyRun) + d;
    const int depth = std::min(kKeyRun, positions.end - position);
    tile.accumulate(weights.from(0, position - positions.begin), depth, [&](ptrdiff_t k, int pair) {
      if (pair * kPairWidth * sizeof(T) % 64 == 0)
        __builtin_prefetch(later + k * stride + pair * kPairWidth);
      const T* at = values + k * stride + pair * kPairWidth;
      return Pair{load(at), load(at + (pair + 1 < NumPairs ? kLanes : to_high))};
    });
  }
  tile.for_each([&](int q, int pair, Pair sums) { store(out[q] + d + pair * kPairWidth, sums); });
}

// `visible[q]` is the range that query `q` attends to, and must not decrease with `q`. Each row of
// `out` becomes a `PartialAttention`, which is garbage if the query sees nothing of this segment.
template <class T>
void attend(const KvView<T>& kv, Rows queries, const Range* visible, int num_queries, int segment,
            Rows out) {
  const int begin = segment * kSegment;
  const Range positions = {begin, std::min(begin + kSegment, visible[num_queries - 1].end)};
  alignas(64) float memory[kTileRows * kSegment];
  const Rows scores = {memory, kSegment};
  with_height(num_queries, [&]<int Height>() {
    score_keys<Height>(kv, queries, positions, scores);
    for (int q = 0; q < Height; ++q) {
      const int end = std::clamp(visible[q].end - begin, 1, positions.size());
      const Range seen = {std::clamp(visible[q].begin - begin, 0, end - 1), end};
      exponentiate(scores[q], seen, positions.size(),
                   {out[q], PartialAttention::size_for(kv.head_dim)});
    }
    constexpr int kPairs = pairs_for(Height);
    int d = 0;
    for (; d + kPairs * kPairWidth <= kv.head_dim; d += kPairs * kPairWidth) {
      weigh_values<Height, kPairs>(kv, scores, positions, d, out);
    }
    for (; d < kv.head_dim; d += kPairWidth) weigh_values<Height, 1>(kv, scores, positions, d, out);
  });
}

}  // namespace baton
