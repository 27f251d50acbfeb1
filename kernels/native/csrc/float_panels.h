// Matmul with fp32, fp16 or bf16 weights. They are widened in registers, and summed in fp32.
#pragma once

#include "tile.h"

namespace baton {

template <class T>
inline Pair load_pair(const T* from) {
  return {load(from), load(from + kLanes)};
}

// bf16 interleaves a pair's two vectors in each 32-bit lane, so one instruction widens each.
inline Pair load_pair(const BFloat* from) {
  Bits both;
  std::memcpy(&both, from, sizeof both);
  return {bit_cast<Vec>(both << 16), bit_cast<Vec>(both & 0xffff0000)};
}

// Where `load_pair` expects this column.
template <class T>
constexpr int place_in_pair(int column) {
  return std::is_same_v<T, BFloat> ? column % kLanes * 2 + column / kLanes : column;
}

// A panel is [depth][kPairWidth].
template <class T>
struct FloatPanels {
  using Inputs = Rows;
  static constexpr int kRows = kTileRows;
  static constexpr bool kIsWorthExpanding = false;

  static int num_steps(int depth) { return depth; }
  static ptrdiff_t panel_bytes(int depth) { return ptrdiff_t(depth) * kPairWidth * sizeof(T); }

  template <class From>
  static void pack(const From* values, int depth, int column, char* panel) {
    T* to = reinterpret_cast<T*>(panel) + place_in_pair<T>(column);
    for (ptrdiff_t k = 0; k < depth; ++k) {
      if constexpr (std::is_same_v<From, T>) {
        to[k * kPairWidth] = values[k];
      } else {
        to[k * kPairWidth] = narrow<T>(widen(values[k]));
      }
    }
  }

  static void unpack(const Matrix& matrix, const char* panel, int column, float* to) {
    const T* from = reinterpret_cast<const T*>(panel) + place_in_pair<T>(column);
    for (ptrdiff_t k = 0; k < matrix.depth; ++k) to[k] = widen(from[k * kPairWidth]);
  }

  // `out` is [NumRows][NumPanels].
  template <int NumRows, int NumPanels>
  [[gnu::noinline]] static void multiply(Rows x, const Matrix& matrix, PanelList<NumPanels> panels,
                                         Lookahead ahead, Pair* out) {
    Tile<NumRows, NumPanels> tile;
    tile.accumulate(x, matrix.depth, [&](ptrdiff_t k, int panel) {
      ahead.fetch<kPairWidth * sizeof(T)>(panels[panel], k);
      return load_pair(reinterpret_cast<const T*>(panels[panel]) + k * kPairWidth);
    });
    tile.for_each([&](int row, int panel, Pair sums) { out[row * NumPanels + panel] = sums; });
  }
};

}  // namespace baton
