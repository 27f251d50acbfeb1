// What the kernels need from AVX-512.
#pragma once

#include <immintrin.h>

#include "numbers.h"

namespace baton {

inline constexpr int kLanes = 16;
inline constexpr int kTileRows = 12;  // 24 sums, of 32 registers.
inline constexpr int kFewRows = 4;    // As many sums, across three panels.

using Vec = float __attribute__((vector_size(4 * kLanes)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Vec load(const Half* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline Half to_half(float value) { return Half(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace baton
