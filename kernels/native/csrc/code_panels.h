// Matmul with quantized weights. A weight is `scale * code + offset`, with a scale and an offset
// for each group of a column. The inputs are quantized to bytes in the same groups.
//
// A group's products are summed exactly, as integers, and the groups are added in order. So, as
// with floats, a row's result does not depend on its tile.
#pragma once

#include "float_panels.h"
#include "input_codes.h"

namespace baton {

inline constexpr int kCodesPerLane = 4;

enum class Code {
  kByte,    // From -128 to 127.
  kNibble,  // From 0 to 15.
  kLevel,   // A nibble that picks a byte from the matrix's `levels`.
};

// A panel is a `Weights` for each group of its depth.
template <Code Kind, int GroupSize, bool HasOffsets>
struct CodePanels {
  using Inputs = InputRows<GroupSize>;
  static constexpr int kRows = kInt8TileRows;
  static constexpr int kSteps = GroupSize / kCodesPerLane;

  struct Weights {
    Half factors[1 + HasOffsets][kPairWidth];  // Scales, and then offsets.
    // With 4-bit codes, a byte's low nibble is for the pair's low vector, and its high for the
    // high.
    uint8_t codes[kSteps][Kind == Code::kByte ? kPairWidth : kLanes][kCodesPerLane];
  };

  static int num_groups(int depth) { return ceil_div(depth, GroupSize); }
  static int num_steps(int depth) { return num_groups(depth) * kSteps; }
  static ptrdiff_t panel_bytes(int depth) { return num_groups(depth) * sizeof(Weights); }

  static void quantize(const float* row, int depth, InputGroup<GroupSize>* to) {
    // Products with nibbles cannot saturate.
    const auto size = [](Vec x) { return Kind == Code::kNibble ? abs(x) : size_with_neighbour(x); };
    quantize_row(row, depth, size, to);
  }

  // Packs row `row` of `from` into a column of the panel, which must start as zeros.
  static void pack(const Codes& from, ptrdiff_t row, int depth, int column, char* panel) {
    auto* to = reinterpret_cast<Weights*>(panel);
    for (int at = 0; at < depth; at += GroupSize, ++to) {
      const ptrdiff_t group = row * num_groups(depth) + at / GroupSize;
      int8_t codes[GroupSize] = {};
      std::copy_n(from.codes + row * depth + at, std::min(GroupSize, depth - at), codes);
      put(codes, column, *to);
      to->factors[0][column] = narrow<Half>(from.scales[group]);
      if constexpr (HasOffsets) to->factors[1][column] = narrow<Half>(from.offsets[group]);
    }
  }

  // Quantizes floating weights.
  template <class From>
  static void pack(const From* values, int depth, int column, char* panel)
    requires(Kind == Code::kByte && !HasOffsets)
  {
    auto* to = reinterpret_cast<Weights*>(panel);
    for (int at = 0; at < depth; at += GroupSize, ++to) {
      const Group<GroupSize> group(values + at, depth - at);
      // Adding the smallest fp16 keeps every code within 127, however the scale is rounded.
      const Half scale = to->factors[0][column] = narrow<Half>(group.scale(abs) + 0x1p-24f);
      int8_t codes[GroupSize];
      group.encode(widen(scale), codes);
      put(codes, column, *to);
    }
  }

  static void unpack(const Matrix& matrix, const char* panel, int column, float* to) {
    for (int k = 0; k < matrix.depth; ++k) {
      const Weights& group = reinterpret_cast<const Weights*>(panel)[k / GroupSize];
      const auto& step = group.codes[k % GroupSize / kCodesPerLane];
      const int byte = step[column % std::size(step)][k % kCodesPerLane];
      const int nibble = byte >> 4 * (column / kLanes) & 15;
      int code = Kind == Code::kLevel ? matrix.levels[nibble] : nibble;
      if constexpr (Kind == Code::kByte) code = int8_t(byte - kWeightOffset);
      to[k] = code * widen(group.factors[0][column]);
      if constexpr (HasOffsets) to[k] += widen(group.factors[1][column]);
    }
  }

  // `out` is [NumRows][NumPanels].
  template <int NumRows, int NumPanels>
  [[gnu::noinline]] static void multiply(Inputs x, const Matrix& matrix, const char* panels,
                                         Lookahead ahead, Pair* __restrict out) {
    const ptrdiff_t count = num_groups(matrix.depth);
    const Ints levels = Kind == Code::kLevel ? levels_of(matrix) : Ints{};
    std::fill_n(out, NumRows * NumPanels, Pair{});
    for (ptrdiff_t group = 0; group < count; ++group) {
      const auto* weights = reinterpret_cast<const Weights*>(panels) + group;
      Ints sums[NumRows][NumPanels][2];
      unrolled<NumRows, NumPanels>([&](int row, int panel) {
        const int32_t start = Kind == Code::kNibble ? 0 : x[row][group].correction;
        sums[row][panel][0] = sums[row][panel][1] = Ints{} + start;
      });
#pragma GCC unroll 2
      for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
        for (int panel = 0; panel < NumPanels; ++panel) {
          ahead.fetch<sizeof *weights->codes>(group * kSteps + step,
                                              panel * count * sizeof(Weights));
          const auto [low, high] = load_codes(weights[panel * count].codes[step][0], levels);
#pragma GCC unroll 16
          for (int row = 0; row < NumRows; ++row) {
            int32_t lane;
            std::memcpy(&lane, x[row][group].codes + step * kCodesPerLane, sizeof lane);
            sums[row][panel][0] = add_products(low, Ints{} + lane, sums[row][panel][0]);
            sums[row][panel][1] = add_products(high, Ints{} + lane, sums[row][panel][1]);
          }
        }
      }
      unrolled<NumRows, NumPanels>([&](int row, int panel) {
        Pair& total = out[row * NumPanels + panel];
        total.low = add_group(sums[row][panel][0], weights[panel * count], 0, x[row][group],
                              total.low);
        total.high = add_group(sums[row][panel][1], weights[panel * count], kLanes, x[row][group],
                               total.high);
      });
    }
  }

 private:
  static void put(const int8_t* codes, int column, Weights& to) {
    for (int step = 0; step < kSteps; ++step) {
      uint32_t lane, other;
      std::memcpy(&lane, codes + step * kCodesPerLane, sizeof lane);
      uint8_t* place = to.codes[step][column % std::size(to.codes[step])];
      if constexpr (Kind == Code::kByte) {
        lane ^= 0x01010101u * kWeightOffset;
      } else {
        std::memcpy(&other, place, sizeof other);
        lane = other | (lane & kLowNibbles) << 4 * (column / kLanes);
      }
      std::memcpy(place, &lane, sizeof lane);
    }
  }

  // Repeats the 16 levels across the vector, as `look_up` expects.
  static Ints levels_of(const Matrix& matrix) {
    int8_t levels[sizeof(Ints)];
    for (size_t i = 0; i < sizeof levels; ++i) levels[i] = matrix.levels[i % 16] + kWeightOffset;
    return load(levels);
  }

  [[gnu::always_inline]] static std::pair<Ints, Ints> load_codes(const uint8_t* step, Ints levels) {
    const auto* bytes = reinterpret_cast<const int8_t*>(step);
    if constexpr (Kind == Code::kByte) return {load(bytes), load(bytes + sizeof(Ints))};
    const Ints low = load(bytes) & kLowNibbles, high = load(bytes) >> 4 & kLowNibbles;
    if constexpr (Kind == Code::kLevel) return {look_up(levels, low), look_up(levels, high)};
    return {low, high};
  }

  [[gnu::always_inline]] static Ints add_products(Ints codes, Ints inputs, Ints sums) {
    return Kind == Code::kNibble ? short_dot(codes, inputs, sums) : dot(codes, inputs, sums);
  }

  [[gnu::always_inline]] static Vec add_group(Ints sums, const Weights& weights, int column,
                                              const InputGroup<GroupSize>& inputs, Vec total) {
    if constexpr (HasOffsets) {
      total = fma(load(weights.factors[1] + column), broadcast(inputs.sum), total);
    }
    const Vec products = to_floats(Kind == Code::kNibble ? end_short_dot(sums) : sums);
    return fma(products, load(weights.factors[0] + column) * inputs.scale, total);
  }

  static constexpr int32_t kLowNibbles = 0x0f0f0f0f;
};

}  // namespace baton
