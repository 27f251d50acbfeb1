// Matmul of activations with packed weights: splits it into tiles, and spreads them over threads.
#pragma once

#include <functional>

#include "packing.h"
#include "thread_pool.h"

namespace baton {

class Multiplier {
 public:
  explicit Multiplier(ThreadPool& threads) : threads_(threads) {}

  // Computes x * matrix + bias, and calls `finish(row, panel, sums)` for each panel of each row.
  template <class Finish>
  void run(const Matrix& matrix, Rows x, int num_rows, Finish finish) {
    const auto finish_tile = [&](Range rows, int panel, const Pair* sums, int stride) {
      for (int row = rows.begin; row < rows.end; ++row, sums += stride) {
        finish(row, panel, matrix.bias ? *sums + load_pair(matrix.bias + panel * kPairWidth) : *sums);
      }
    };
    run_tiles(matrix, x, num_rows, std::cref(finish_tile));
  }

 private:
  // Type-erased, so that the code below is compiled once for each weight type, and not per caller.
  using FinishTile = std::function<void(Range rows, int panel, const Pair* sums, int stride)>;

  void run_tiles(const Matrix& matrix, Rows x, int num_rows, const FinishTile& finish) {
    const int across = ceil_div(matrix.num_panels, kPanelsPerTask);
    const int down = ceil_div(num_rows, kRowsPerTask);
    with_panels(matrix.dtype, [&]<class Panels>() {
      const auto inputs = prepare<Panels>(matrix, x, num_rows);
      threads_.run(down * across, [&](int task, int) {
        const int first = task % across * kPanelsPerTask;
        const Range panels = {first, std::min(first + kPanelsPerTask, matrix.num_panels)};
        run_task<Panels>(matrix, inputs, share_of_rows<Panels>(num_rows, task / across, down),
                         panels, finish);
      });
    });
  }

  // A core reaches its memory bandwidth only when it reads several distant streams.
  static constexpr int kPanelsPerTask = 3;
  static constexpr int kStreamLeadBytes = 1024;
  // A task's inputs stay in the L2 cache while a thread goes through its panels.
  static constexpr int kRowsPerTask = 48;

  // The rows of one band of tasks. Only the last band may end in a partial tile.
  template <class Panels>
  static Range share_of_rows(int num_rows, int band, int num_bands) {
    const Range tiles = Range{0, ceil_div(num_rows, Panels::kRows)}.share(band, num_bands);
    return {tiles.begin * Panels::kRows, std::min(tiles.end * Panels::kRows, num_rows)};
  }

  Rows reordered(const Matrix& matrix, Rows x, int num_rows) {
    const Rows out = reordered_memory_.rows(num_rows, matrix.depth);
    each_row(threads_, num_rows, [&](int row) {
      for (int k = 0; k < matrix.depth; ++k) out[row][k] = x[row][matrix.order[k]];
    });
    return out;
  }

  template <class Panels, class Inputs = typename Panels::Inputs>
  Inputs prepare(const Matrix& matrix, Rows x, int num_rows) {
    if (matrix.order) x = reordered(matrix, x, num_rows);
    if constexpr (std::is_same_v<Inputs, Rows>) {
      return x;
    } else {
      const Inputs out = {input_memory_.rows(num_rows, Inputs::num_floats(matrix.depth))};
      each_row(threads_, num_rows,
               [&](int row) { Panels::quantize(x[row], matrix.depth, out[row]); });
      return out;
    }
  }

  template <class Panels>
  static void run_task(const Matrix& matrix, typename Panels::Inputs x, Range rows, Range panels,
                       const FinishTile& finish) {
    const int depth = matrix.depth, num_steps = Panels::num_steps(depth);
    const ptrdiff_t panel_bytes = Panels::panel_bytes(depth);
    Pair sums[std::max(Panels::kRows, kFewRows * kPanelsPerTask)];

    if (rows.size() <= kFewRows && panels.size() == kPanelsPerTask) {
      const char* weights = matrix.panels + panels.begin * panel_bytes;
      const Lookahead ahead = {weights + kStreamLeadBytes, panel_bytes / num_steps};
      with_height<kFewRows>(rows.size(), [&]<int Height>() {
        Panels::template multiply<Height, kPanelsPerTask>(x.from(rows.begin), matrix, weights,
                                                          ahead, sums);
      });
      for (int i = 0; i < kPanelsPerTask; ++i) {
        finish(rows, panels.begin + i, sums + i, kPanelsPerTask);
      }
      return;
    }

    // Each tile prefetches a part of the next panel, to overlap memory reads with arithmetic.
    const int num_tiles = ceil_div(rows.size(), Panels::kRows);
    const ptrdiff_t fetch_stride = (panel_bytes / num_steps + num_tiles - 1) / num_tiles;
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      const char* weights = matrix.panels + panel * panel_bytes;
      for (int index = 0; index < num_tiles; ++index) {
        const Range tile = rows.share(index, num_tiles);  // Even heights, as a short tile is slow.
        const Lookahead ahead = {weights + panel_bytes + panel_bytes * index / num_tiles,
                                 fetch_stride};
        with_height<Panels::kRows>(tile.size(), [&]<int Height>() {
          Panels::template multiply<Height, 1>(x.from(tile.begin), matrix, weights, ahead, sums);
        });
        finish(tile, panel, sums, 1);
      }
    }
  }

  ThreadPool& threads_;
  Scratch reordered_memory_, input_memory_;
};

}  // namespace baton
