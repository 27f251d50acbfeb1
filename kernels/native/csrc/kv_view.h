// One KV head of one layer of one sequence, addressed by position.
#pragma once

#include <cstddef>

#include "vec.h"

namespace baton {

// An aligned run of this many positions never crosses a block.
inline constexpr int kKeyRun = 16;

template <class T>
class KvView {
 public:
  KvView(const Model& model, const int32_t* block_table, int layer, int kv_head)
      : block_size(model.pool.block_size),
        head_dim(model.head_dim),
        table_(block_table),
        half_(ptrdiff_t(block_size) * head_dim),
        block_stride_(2 * half_ * model.num_layers * model.num_kv_heads),
        head_(static_cast<T*>(model.pool.blocks) +
              2 * half_ * (layer * model.num_kv_heads + kv_head)) {}

  // A key's elements are `block_size` apart, so that one load takes neighbouring positions.
  T* key(int position) const { return block(position) + position % block_size; }
  T* value(int position) const {
    return block(position) + half_ + position % block_size * head_dim;
  }

  void write(int position, const float* new_key, const float* new_value) const {
    T *to_key = key(position), *to_value = value(position);
    for (int d = 0; d < head_dim; ++d) {
      to_key[d * block_size] = narrow<T>(new_key[d]);
      to_value[d] = narrow<T>(new_value[d]);
    }
  }

  const int block_size, head_dim;

 private:
  T* block(int position) const { return head_ + table_[position / block_size] * block_stride_; }

  const int32_t* table_;
  const ptrdiff_t half_, block_stride_;
  T* head_;
};

}  // namespace baton
