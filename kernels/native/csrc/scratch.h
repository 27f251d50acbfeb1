// Scratch memory that is reused from step to step.
#pragma once

#include <vector>

#include "tile.h"

namespace baton {

class Scratch {
 public:
  // Grows to fit. Asking again for the same shape gives the same rows.
  Rows rows(size_t num_rows, int width) {
    // Rows are an odd number of cache lines apart, so that a tile's rows use different cache sets.
    const size_t lines_per_row = ceil_div(width, kFloatsPerLine) | 1;
    if (lines_.size() < num_rows * lines_per_row) lines_.resize(num_rows * lines_per_row);
    return {reinterpret_cast<float*>(lines_.data()), ptrdiff_t(lines_per_row * kFloatsPerLine)};
  }

 private:
  static constexpr int kFloatsPerLine = 16;
  struct alignas(64) Line {
    float floats[kFloatsPerLine];
  };
  std::vector<Line> lines_;
};

}  // namespace baton
