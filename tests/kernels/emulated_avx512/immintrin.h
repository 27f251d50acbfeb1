// The AVX-512 intrinsics that the kernels use, a lane at a time, as Intel's manual defines them.
// With this in place of the compiler's header, the 16-lane kernels run on any processor.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "numbers.h"

using __m512 = float __attribute__((vector_size(64)));
struct __m256i {
  uint16_t halves[16];
};
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

[[gnu::noinline]] inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

inline __m256i _mm256_loadu_si256(const __m256i* from) { return *from; }

[[gnu::noinline]] inline __m512 _mm512_cvtph_ps(__m256i from) {
  __m512 to = {};
  for (int lane = 0; lane < 16; ++lane) {
    const int bits = from.halves[lane], exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent ? std::ldexp(float(1024 + fraction), exponent - 25)
                                : std::ldexp(float(fraction), -24);
    to[lane] = bits >> 15 ? -size : size;
  }
  return to;
}

inline uint16_t _cvtss_sh(float value, int) { return uint16_t(baton::to_half_portably(value)); }
