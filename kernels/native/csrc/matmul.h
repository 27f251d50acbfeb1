// Products of activations with packed weights. Weights widen in registers, and sums are fp32.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace baton {

// A core reaches its memory bandwidth only when it reads several distant streams.
inline constexpr int kPanelsPerTask = 3;
// A task's inputs stay in the L2 cache while it goes through its panels.
inline constexpr int kRowsPerTask = 48;

template <class T>
inline Pair load_weights(const T* from) {
  return {load(from), load(from + kLanes)};
}

// bf16 panels keep the two vectors in the two halves of each lane, so each widens in one step.
inline Pair load_weights(const BFloat* from) {
  Bits both;
  std::memcpy(&both, from, sizeof both);
  return {bit_cast<Vec>(both << 16), bit_cast<Vec>(both & 0xffff0000)};
}

template <class T>
inline const T* panel_at(const Matrix& matrix, ptrdiff_t panel) {
  return static_cast<const T*>(matrix.panels) + panel * matrix.depth * kPairWidth;
}

template <class T, int NumRows, int NumPanels, class Finish>
[[gnu::noinline]] void multiply_tile(const Matrix& matrix, Rows x, int first_row, int first_panel,
                                     const Finish& finish) {
  const T* weights = panel_at<T>(matrix, first_panel);
  const ptrdiff_t panel_size = ptrdiff_t(matrix.depth) * kPairWidth;
  Tile<NumRows, NumPanels> tile;
  tile.accumulate(x.from(first_row), matrix.depth, [&](ptrdiff_t k, int panel) {
    const T* at = weights + panel * panel_size + k * kPairWidth;
    __builtin_prefetch(at + 32 * kPairWidth);
    return load_weights(at);
  });
  tile.for_each([&](int row, int panel, Pair sums) {
    if (matrix.bias) {
      const Pair bias = load_weights(matrix.bias + (first_panel + panel) * kPairWidth);
      sums = {sums.low + bias.low, sums.high + bias.high};
    }
    finish(first_row + row, first_panel + panel, sums);
  });
}

template <class T, class Finish>
void multiply_task(const Matrix& matrix, Rows x, int first_row, int num_rows, int first_panel,
                   int num_panels, const Finish& finish) {
  if (num_rows <= kFewRows && num_panels == kPanelsPerTask) {
    return with_height<kFewRows>(num_rows, [&]<int Height>() {
      multiply_tile<T, Height, kPanelsPerTask>(matrix, x, first_row, first_panel, finish);
    });
  }
  // Tiles of even height: a short last tile would leave the multipliers idle.
  const int num_tiles = ceil_div(num_rows, kTileRows);
  for (int panel = first_panel; panel < first_panel + num_panels; ++panel) {
    for (int tile = 0; tile < num_tiles; ++tile) {
      const int begin = num_rows * tile / num_tiles, end = num_rows * (tile + 1) / num_tiles;
      with_height(end - begin, [&]<int Height>() {
        multiply_tile<T, Height, 1>(matrix, x, first_row + begin, panel, finish);
      });
    }
  }
}

// Hands x * matrix + bias to `finish(row, panel, sums)`, a panel's width at a time.
template <class Finish>
void multiply(ThreadPool& threads, const Matrix& matrix, Rows x, int num_rows, Finish finish) {
  const int across = ceil_div(matrix.num_panels, kPanelsPerTask);
  const int down = ceil_div(num_rows, kRowsPerTask);
  with_type(matrix.dtype, [&]<class T>() {
    threads.run(down * across, [&](int task, int) {
      const int band = task / across, panel = task % across * kPanelsPerTask;
      const int begin = int64_t(num_rows) * band / down;
      const int end = int64_t(num_rows) * (band + 1) / down;
      const int num_panels = std::min(kPanelsPerTask, matrix.num_panels - panel);
      multiply_task<T>(matrix, x, begin, end - begin, panel, num_panels, finish);
    });
  });
}

// Copies out the weights of one output column. This is how a token finds its embedding, so a
// model with a tied head holds that table once.
inline void unpack_column(const Matrix& matrix, int column, float* to) {
  with_type(matrix.dtype, [&]<class T>() {
    const T* panel = panel_at<T>(matrix, column / kPairWidth);
    for (ptrdiff_t k = 0; k < matrix.depth; ++k) {
      float widened[kPairWidth];
      store(widened, load_weights(panel + k * kPairWidth));
      to[k] = widened[column % kPairWidth];
    }
  });
}

}  // namespace baton
