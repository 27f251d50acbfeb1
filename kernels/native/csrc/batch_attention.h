// Attention for a whole batch: splits the queries into tiles, and spreads them over threads.
#pragma once

#include <vector>

#include "attention.h"
#include "ops.h"
#include "thread_pool.h"

namespace baton {

class BatchAttention {
 public:
  BatchAttention(const KvPool& pool, ThreadPool& threads) : pool_(pool), threads_(threads) {}

  // A row of `queries` or of `out` is [head][head_dim]. One of `log_sums` is [head].
  struct LayerCall {
    const AttentionOp& op;
    const Batch& batch;
    Rows queries, out, log_sums;
  };

  // Call for each new batch. Until then, layers of one shape share a plan.
  void forget_plan() { group_ = 0; }

  void run(const LayerCall& call) {
    const KvLayer& layer = call.op.layer;
    const int group = call.op.num_heads / layer.num_kv_heads;
    if (group != group_ || layer.num_kv_heads != num_kv_heads_ || layer.head_dim != head_dim_) {
      group_ = group, num_kv_heads_ = layer.num_kv_heads, head_dim_ = layer.head_dim;
      width_ = PartialAttention::size_for(head_dim_);
      plan_tiles(call.batch);
    }
    if (parts_.empty()) {
      return threads_.run(int(tiles_.size()), [&](int task, int thread) {
        const Rows scratch = per_thread_.from(thread * 3 * kTileRows);
        finish(call, tiles_[task], [&](int segment) {
          const bool is_first = segment == first_segment(call, tiles_[task], 0);
          const Rows sums = scratch.from(is_first ? kTileRows : 2 * kTileRows);
          attend_segment(call, tiles_[task], segment, scratch, sums);
          return sums;
        });
      });
    }
    threads_.run(int(parts_.size()), [&](int task, int thread) {
      const auto [tile, segment] = parts_[task];
      if (segment < first_segment(call, *tile, 0)) return;
      const Rows scratch = per_thread_.from(thread * 3 * kTileRows);
      attend_segment(call, *tile, segment, scratch, part_sums_.from(task * kTileRows));
    });
    each_row(threads_, int(tiles_.size()), [&](int index) {
      const QueryTile& tile = tiles_[index];
      finish(call, tile,
             [&](int segment) { return part_sums_.from((tile.first_part + segment) * kTileRows); });
    });
  }

 private:
  static constexpr int kTilesPerThread = 4;

  // Consecutive queries of one sequence that share a KV head, indexed as row * group + head.
  struct QueryTile {
    int sequence, kv_head;
    Range queries;
    int num_segments, first_part = 0;
  };

  struct Part {
    const QueryTile* tile;
    int segment;
  };

  void plan_tiles(const Batch& batch) {
    tiles_.clear();
    for (int sequence = 0; sequence < batch.num_sequences; ++sequence) {
      const int begin = batch.row_starts[sequence] * group_;
      const int end = batch.row_starts[sequence + 1] * group_;
      for (int kv_head = 0; kv_head < num_kv_heads_; ++kv_head) {
        for (int first = begin; first < end; first += kTileRows) {
          const Range queries = {first, std::min(first + kTileRows, end)};
          const int length = batch.end_of_view((queries.end - 1) / group_);
          tiles_.push_back({sequence, kv_head, queries, ceil_div(length, kSegment)});
        }
      }
    }
    // With too few tiles to keep all threads busy, each segment becomes a task of its own.
    parts_.clear();
    if (threads_.size() > 1 && int(tiles_.size()) < kTilesPerThread * threads_.size()) {
      for (QueryTile& tile : tiles_) {
        tile.first_part = int(parts_.size());
        for (int segment = 0; segment < tile.num_segments; ++segment)
          parts_.push_back({&tile, segment});
      }
    }
    part_sums_ = part_memory_.rows(parts_.size() * kTileRows, width_);
    per_thread_ = thread_memory_.rows(threads_.size() * 3 * kTileRows, width_);
  }

  float* head_of(Rows rows, const QueryTile& tile, int q) const {
    const int index = tile.queries.begin + q;
    return rows[index / group_] + (tile.kv_head * group_ + index % group_) * head_dim_;
  }

  Range visible_to(const LayerCall& call, const QueryTile& tile, int q) const {
    const int row = (tile.queries.begin + q) / group_, end = call.batch.end_of_view(row);
    const int window = call.op.window;
    if (!window) return {0, end};
    return {call.batch.held ? call.batch.held[row].window_begin : std::max(end - window, 0), end};
  }

  int first_segment(const LayerCall& call, const QueryTile& tile, int q) const {
    return visible_to(call, tile, q).begin / kSegment;
  }

  void attend_segment(const LayerCall& call, const QueryTile& tile, int segment, Rows scaled,
                      Rows sums) const {
    const int dim = head_dim_;
    const float scale = call.op.scale;
    Range visible[kTileRows];
    for (int q = 0; q < tile.queries.size(); ++q) {
      const float* query = head_of(call.queries, tile, q);
      for (int d = 0; d < dim; ++d) scaled[q][d] = query[d] * scale;
      visible[q] = visible_to(call, tile, q);
    }
    with_type(pool_.dtype, [&]<class T>() {
      const KvView<T> kv(pool_, call.op.layer, call.batch.block_table(tile.sequence), tile.kv_head);
      attend(kv, scaled, visible, tile.queries.size(), segment, sums);
    });
  }

  // Merges `sums_of(segment)` over all segments in order, and writes the normalized result.
  template <class SumsOf>
  void finish(const LayerCall& call, const QueryTile& tile, SumsOf sums_of) const {
    const int first = first_segment(call, tile, 0);
    const Rows totals = first < tile.num_segments ? sums_of(first) : Rows{};
    for (int segment = first + 1; segment < tile.num_segments; ++segment) {
      const Rows sums = sums_of(segment);
      for (int q = 0; q < tile.queries.size(); ++q) {
        if (segment <= first_segment(call, tile, q)) {
          std::copy_n(sums[q], width_, totals[q]);  // Earlier segments were outside its window.
        } else if (segment * kSegment < visible_to(call, tile, q).end) {
          PartialAttention{totals[q], width_}.merge({sums[q], width_});
        }
      }
    }
    for (int q = 0; q < tile.queries.size(); ++q) {
      const int index = tile.queries.begin + q, head = tile.kv_head * group_ + index % group_;
      const float sink = call.op.sinks ? call.op.sinks[head] : -INFINITY;
      float* result = head_of(call.out, tile, q);
      float log_sum = sink;
      if (visible_to(call, tile, q).size() == 0) {
        std::fill_n(result, head_dim_, 0.0f);
      } else {
        const PartialAttention sums = {totals[q], width_};
        if (call.op.sinks) sums.add_sink(sink);
        const float inverse = 1 / sums.total();
        for (int d = 0; d < head_dim_; ++d) result[d] = sums.row[d] * inverse;
        if (call.log_sums.data) log_sum = sums.peak() + std::log(sums.total());
      }
      if (call.log_sums.data) call.log_sums[index / group_][head] = log_sum;
    }
  }

  const KvPool pool_;
  ThreadPool& threads_;
  int group_ = 0, num_kv_heads_ = 0, head_dim_ = 0, width_ = 0;  // The shape that was planned.
  std::vector<QueryTile> tiles_;
  std::vector<Part> parts_;
  Scratch part_memory_, thread_memory_;
  Rows part_sums_ = {};
  Rows per_thread_ = {};  // Three tiles for each thread: queries, totals and one segment's sums.
};

}  // namespace baton
