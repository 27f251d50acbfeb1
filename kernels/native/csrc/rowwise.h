// Operations on one row at a time: norms, RoPE and activations.
#pragma once

#include "vec.h"

namespace baton {

// The sum of `term(x)` over a row.
template <class Term>
inline float sum_over(const float* row, int size, Term term) {
  Vec sums = {};
  int at = 0;
  for (; at + kLanes <= size; at += kLanes) sums += term(load(row + at));
  float sum = sum_of_lanes(sums);
  for (; at < size; ++at) sum += term(row[at]);
  return sum;
}

// `to` may be `row`.
inline void normalize(const Model& model, Norm norm, const float* row, int size, float* to) {
  const bool centres = model.norm_kind == NormKind::kLayer;
  const float mean = centres ? sum_over(row, size, [](auto x) { return x; }) / size : 0;
  const float squares = sum_over(row, size, [mean](auto x) { return (x - mean) * (x - mean); });
  const float scale = 1 / std::sqrt(squares / size + model.norm_eps);
  for (int at = 0; at < size; ++at) to[at] = (row[at] - mean) * scale * norm.weight[at];
  if (norm.bias) {
    for (int at = 0; at < size; ++at) to[at] += norm.bias[at];
  }
}

// Rotates element i with element i + half, given `half` cosines and then `half` sines.
inline void rotate(float* __restrict head, const float* __restrict turn, int half) {
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * turn[i] - second * turn[half + i];
    head[half + i] = second * turn[i] + first * turn[half + i];
  }
}

inline Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kRelu:
      return x < 0 ? Vec{} : x;
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
      return x / (1 + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    default:
      return x / (1 + exp(-x));
  }
}

}  // namespace baton
