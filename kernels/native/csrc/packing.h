// Maps each weight type to its panel layout, and packs and unpacks weights.
#pragma once

#include "code_panels.h"
#include "float_panels.h"

namespace baton {

// Calls `body.operator()<Panels>()` with the panel layout for `dtype`.
template <class Body>
inline void with_panels(DType dtype, Body body) {
  switch (dtype) {
    case DType::kInt8:
      return body.template operator()<CodePanels<8, Code::kSigned, 32, false>>();
    case DType::kInt8Offset:
      return body.template operator()<CodePanels<8, Code::kSigned, 32, true>>();
    case DType::kInt6:
      return body.template operator()<CodePanels<6, Code::kSigned, 16, false>>();
    case DType::kInt5:
      return body.template operator()<CodePanels<5, Code::kSigned, 32, false>>();
    case DType::kInt5Offset:
      return body.template operator()<CodePanels<5, Code::kUnsigned, 32, true>>();
    case DType::kInt4:
      return body.template operator()<CodePanels<4, Code::kUnsigned, 32, true>>();
    case DType::kInt4Fine:
      return body.template operator()<CodePanels<4, Code::kUnsigned, 16, true>>();
    case DType::kInt4Levels:
      return body.template operator()<CodePanels<4, Code::kLevel, 32, false>>();
    default:
      with_type(dtype, [&]<class T>() { body.template operator()<FloatPanels<T>>(); });
  }
}

template <class Panels>
char* panel_of(const Matrix& matrix, int column) {
  return matrix.panels + column / kPairWidth * Panels::panel_bytes(matrix.depth);
}

// Row `i` of `source` becomes the output column `columns[i]`.
template <class From>
void pack_floats(const From* source, const int32_t* columns, int count, const Matrix& to) {
  with_panels(to.dtype, [&]<class Panels>() {
    if constexpr (requires { Panels::pack(source, 0, 0, nullptr); }) {
      for (ptrdiff_t i = 0; i < count; ++i) {
        char* panel = panel_of<Panels>(to, columns[i]);
        Panels::pack(source + i * to.depth, to.depth, columns[i] % kPairWidth, panel);
      }
    }
  });
}

inline void pack_codes(const Codes& source, const int32_t* columns, int count, const Matrix& to) {
  with_panels(to.dtype, [&]<class Panels>() {
    if constexpr (requires { Panels::pack(source, 0, 0, 0, nullptr); }) {
      for (ptrdiff_t i = 0; i < count; ++i) {
        char* panel = panel_of<Panels>(to, columns[i]);
        Panels::pack(source, i, to.depth, columns[i] % kPairWidth, panel);
      }
    }
  });
}

// Copies out the weights of one output column. Embedding lookup uses this, so a model with a tied
// head stores that table only once.
inline void unpack_column(const Matrix& matrix, int column, float* to) {
  with_panels(matrix.dtype, [&]<class Panels>() {
    Panels::unpack(matrix, panel_of<Panels>(matrix, column), column % kPairWidth, to);
  });
}

}  // namespace baton
