// Includes this build's instruction set from `isa/`, and defines the operations that all share.
//
// Each instruction set is compiled into its own library, so that its code never runs on a CPU that
// lacks it. All use -ffp-contract=off: only an explicit `fma` fuses a multiply and an add, so
// rounding is the same in every tile shape.
#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#if defined(BATON_ISA_AVX512)
#include "isa/avx512.h"
#elif defined(BATON_ISA_AVX2)
#include "isa/avx2.h"
#elif defined(BATON_ISA_NEON)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

namespace baton {

using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));

// Adding it to a small number leaves the nearest integer in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

inline Vec to_floats(Ints value) { return __builtin_convertvector(value, Vec); }
inline Vec broadcast(float value) { return value - Vec{}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec abs(Vec value) { return Vec(Bits(value) & 0x7fffffff); }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

inline Vec load(const float* from) {
  Vec value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Ints load(const int8_t* from) {
  Ints value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Vec load(const BFloat* from) {
  uint16_t __attribute__((vector_size(sizeof(Vec) / 2))) narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  return bit_cast<Vec>(__builtin_convertvector(narrow, Bits) << 16);
}

inline void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }

// What fp16 cannot hold becomes NaN, which reaches the logits. Infinity might not.
template <class T>
inline T narrow(float value) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(can_hold<Half>(value) ? value : NAN);
  } else if constexpr (std::is_same_v<T, BFloat>) {
    return to_bfloat(value);
  } else {
    return value;
  }
}

// Reduces the lanes as a tree: each with the one `Distance` away, and then at half that distance.
template <int Distance = kLanes / 2, class Combine>
inline float fold(Vec value, Combine combine) {
  if constexpr (Distance == 0) {
    return value[0];
  } else {
    const Vec partners = [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return Vec{value[Lane ^ Distance]...};
    }
    (std::make_integer_sequence<int, kLanes>());
    return fold<Distance / 2>(combine(value, partners), combine);
  }
}

inline float sum_of_lanes(Vec value) { return fold(value, std::plus<Vec>()); }
inline float largest_lane(Vec value) {
  return fold(value, [](Vec a, Vec b) { return max(a, b); });
}

// e^x as 2^n * e^r, with e^r from its Taylor series. Exactly 0 below -87, which masks rely on.
inline Vec exp(Vec x) {
  constexpr float kLog2e = 1.44269504f, kLn2High = 0x1.63p-1f, kLn2Low = -2.12194440e-4f;
  const Vec bounded = min(broadcast(88), max(broadcast(-87), x));  // This order preserves NaN.
  const Vec rounded = fma(bounded, broadcast(kLog2e), broadcast(kRounder));
  const Vec n = rounded - kRounder;
  const Vec r = fma(n, broadcast(-kLn2Low), fma(n, broadcast(-kLn2High), bounded));
  Vec series = broadcast(1.0f / 720);
#pragma GCC unroll 6
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, broadcast(term));
  }
  const Vec power = bit_cast<Vec>((bit_cast<Bits>(rounded) + 127) << 23);
  return x < -87 ? Vec{} : series * power;
}

}  // namespace baton
