// Attention for a whole batch: splits the queries into tiles, and spreads them over threads.
#pragma once

#include <vector>

#include "attention.h"
#include "thread_pool.h"

namespace baton {

class BatchAttention {
 public:
  BatchAttention(const Model& model, ThreadPool& threads)
      : model_(model),
        threads_(threads),
        group_(model.num_heads / model.num_kv_heads),
        width_(PartialAttention::size_for(model.head_dim)) {}

  // Plans the tiles. Call once for each batch, since all layers share the plan.
  void prepare(const Batch& batch) {
    tiles_.clear();
    for (int sequence = 0; sequence < batch.num_sequences; ++sequence) {
      const int begin = batch.row_starts[sequence] * group_;
      const int end = batch.row_starts[sequence + 1] * group_;
      for (int kv_head = 0; kv_head < model_.num_kv_heads; ++kv_head) {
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

  // A row of `queries` or of `out` is [head][head_dim]. One of `log_sums` is [head].
  void run(const Batch& batch, int layer, Rows queries, Rows out, Rows log_sums) {
    const LayerCall call = {batch, layer, queries, out, log_sums};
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

  struct LayerCall {
    const Batch& batch;
    int layer;
    Rows queries, out, log_sums;
  };

  float* head_of(Rows rows, const QueryTile& tile, int q) const {
    const int index = tile.queries.begin + q;
    return rows[index / group_] + (tile.kv_head * group_ + index % group_) * model_.head_dim;
  }

  Range visible_to(const LayerCall& call, const QueryTile& tile, int q) const {
    const int row = (tile.queries.begin + q) / group_, end = call.batch.end_of_view(row);
    const int window = model_.layers[call.layer].window;
    if (!window) return {0, end};
    return {call.batch.held ? call.batch.held[row].window_begin : std::max(end - window, 0), end};
  }

  int first_segment(const LayerCall& call, const QueryTile& tile, int q) const {
    return visible_to(call, tile, q).begin / kSegment;
  }

  void attend_segment(const LayerCall& call, const QueryTile& tile, int segment, Rows scaled,
                      Rows sums) const {
    const int dim = model_.head_dim;
    const float scale = 1 / std::sqrt(float(dim));
    Range visible[kTileRows];
    for (int q = 0; q < tile.queries.size(); ++q) {
      const float* query = head_of(call.queries, tile, q);
      for (int d = 0; d < dim; ++d) scaled[q][d] = query[d] * scale;
      visible[q] = visible_to(call, tile, q);
    }
    with_type(model_.pool.dtype, [&]<class T>() {
      const KvView<T> kv(model_, call.batch.block_table(tile.sequence), call.layer, tile.kv_head);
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
      const int index = tile.queries.begin + q;
      float* result = head_of(call.out, tile, q);
      float& log_sum = call.log_sums[index / group_][tile.kv_head * group_ + index % group_];
      if (visible_to(call, tile, q).size() == 0) {
        std::fill_n(result, model_.head_dim, 0.0f);
        log_sum = -std::numeric_limits<float>::infinity();
        continue;
      }
      const PartialAttention sums = {totals[q], width_};
      const float inverse = 1 / sums.total();
      for (int d = 0; d < model_.head_dim; ++d) result[d] = sums.row[d] * inverse;
      if (call.batch.held) log_sum = sums.peak() + std::log(sums.total());
    }
  }

  const Model& model_;
  ThreadPool& threads_;
  const int group_, width_;
  std::vector<QueryTile> tiles_;
  std::vector<Part> parts_;
  Scratch part_memory_, thread_memory_;
  Rows part_sums_ = {};
  Rows per_thread_ = {};  // Three tiles for each thread: queries, totals and one segment's sums.
};

}  // namespace baton
