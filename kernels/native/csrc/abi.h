// The records that cross the C boundary. `abi.py` mirrors them field for field.
// Python owns every pointer, and has checked every index.
#pragma once

#include <cstdint>

namespace baton {

// Those after the floating types are for weights only. `code_panels.h` says what they mean.
enum class DType : int32_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt8Fine,
  kInt8Offset,
  kInt4,
  kInt4Fine,
  kInt4Levels,
};

enum class NormKind : int32_t { kRms, kLayer };
enum class Activation : int32_t { kSilu, kRelu, kGeluTanh };

// Stage `s` of layer `l` has the number `l * kStagesPerLayer + s`.
enum Stage : int32_t { kQkv, kAttention, kOutput, kMlp, kStagesPerLayer };

// A weight matrix cut into panels, each two vectors of output columns wide and `depth` inputs
// long. Columns past the real ones are zero. One that a model lacks has no panels.
struct Matrix {
  char* panels;
  const float* bias;     // In the panels' column order, or null.
  const int32_t* order;  // The input that each step of the depth takes. Null: as they come.
  int8_t levels[16];     // What the codes of `kInt4Levels` stand for.
  int32_t num_panels;
  int32_t width;
  int32_t depth;
  DType dtype;
};

// Rows of quantized weights, with a scale and perhaps an offset for each group of a row.
struct Codes {
  const int8_t* codes;
  const float* scales;
  const float* offsets;
};

struct Norm {
  const float* weight;  // Null: there is no norm.
  const float* bias;    // May be null.
};

struct Layer {
  Norm attention_norm;
  Norm query_norm;
  Norm key_norm;
  Norm mlp_norm;
  Matrix qkv[3];  // Side by side. Neighbours that are stored alike are one matrix.
  Matrix output;
  Matrix gate_up;  // A panel is one vector of gate columns and the matching up columns.
  Matrix gate;     // These two stand in for `gate_up` when they are not stored alike,
  Matrix up;       // and this alone when the MLP has no gate.
  Matrix down;
  int32_t window;  // The most positions that a query sees, its own among them. 0: all.
};

// Blocks of [layer][kv head][K, V], with K as [head_dim][block_size] and V as its transpose.
// One vector past the last block must be readable.
struct KvPool {
  void* blocks;
  int32_t block_size;  // A multiple of 16, so that no vector of keys spans two blocks.
  DType dtype;
};

struct Model {
  const Layer* layers;
  Norm final_norm;
  const float* rope_frequencies;  // Null: nothing is rotated.
  Matrix embedding;
  Matrix positions;
  Matrix head;
  KvPool pool;
  int32_t num_layers;
  int32_t hidden_size;
  int32_t num_heads;
  int32_t num_kv_heads;
  int32_t head_dim;
  float norm_eps;
  float rope_scale;
  NormKind norm_kind;
  Activation activation;
  int32_t is_post_norm;
  int32_t keeps_residual;
};

// What a row sees, counted through a block table that has only some of its sequence's blocks.
struct Held {
  int32_t window_begin, end;
  int32_t is_written;  // Whether the last place that it sees is its own.
};

// Rows are tokens. Those of one sequence are adjacent, at consecutive positions.
struct Batch {
  const int32_t* positions;     // [row]
  const int32_t* row_starts;    // [sequence + 1], into the rows
  const int32_t* blocks;        // Every sequence's block table, end to end
  const int32_t* block_starts;  // [sequence + 1], into `blocks`
  const Held* held;             // [row], or null when the tables are whole
  int32_t num_sequences;

  int end_of_view(int row) const { return held ? held[row].end : positions[row] + 1; }
  bool is_written(int row) const { return !held || held[row].is_written; }
  int num_rows() const { return row_starts[num_sequences]; }
  const int32_t* block_table(int sequence) const { return blocks + block_starts[sequence]; }
};

// The table through which the workers of a host share its cores. `kernels/cores.py` describes it.
struct CoreTable {
  int64_t* busy_until_ns;  // [slot], in memory that the workers share
  int32_t num_slots, slot;
  int32_t num_cores, least_threads;
};

// How to choose a token from one row of logits.
struct Choice {
  double fraction;    // In [0, 1): where in the kept tokens' total weight the choice falls.
  float temperature;  // 0 is greedy.
  float top_p;
  float min_p;
  int32_t top_k;  // 0 keeps all.
};

}  // namespace baton
