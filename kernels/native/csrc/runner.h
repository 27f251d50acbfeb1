// The forward pass: runs a model's layers, and owns their threads and scratch memory.
#pragma once

#include <atomic>
#include <vector>

#include "batch_attention.h"
#include "matmul.h"
#include "rowwise.h"
#include "sampler.h"

namespace baton {

// Rows of `hidden` are the residual stream, padded with zeros to whole panels.
class Runner {
 public:
  Runner(const Model& model, int num_threads) : model_(model), threads_(num_threads) {}

  CoreShare& cores() { return threads_.cores(); }

  void embed(const int32_t* tokens, const int32_t* positions, int num_rows, Rows hidden) {
    const Rows learned = normed_memory_.rows(num_rows, model_.hidden_size);
    each_row(threads_, num_rows, [&](int row) {
      unpack_column(model_.embedding, tokens[row], hidden[row]);
      if (!model_.positions.panels) return;
      unpack_column(model_.positions, positions[row], learned[row]);
      for (int at = 0; at < model_.hidden_size; ++at) hidden[row][at] += learned[row][at];
    });
  }

  void run(const Batch& batch, Rows hidden, int first_stage, int end_stage) {
    prepare(batch);
    for (int stage = first_stage; stage < end_stage; ++stage) {
      const int layer = stage / kStagesPerLayer, num_rows = batch.num_rows();
      const Layer& weights = model_.layers[layer];
      switch (stage % kStagesPerLayer) {
        case kQkv:
          project_qkv(batch, layer, hidden);
          break;
        case kAttention:
          attention_.run(batch, layer, qkv_, attended_, log_sums_);
          break;
        case kOutput:
          keep_residual(hidden, num_rows, weights.attention_norm);
          add_product(weights.output, attended_, num_rows, hidden);
          break;
        case kMlp:
          feed_forward(weights, num_rows, hidden);
          break;
      }
      num_stages_run_.fetch_add(1, std::memory_order_relaxed);
    }
  }

  // The output of the last attention stage. The caller may modify it before the next stage.
  Rows attended() const { return attended_; }
  Rows log_sums() const { return log_sums_; }

  // Safe to call from any thread.
  int64_t num_stages_run() const { return num_stages_run_.load(std::memory_order_relaxed); }

  void logits(Rows hidden, int num_rows, Rows out) {
    store_product(model_.head, normed(hidden, num_rows, model_.final_norm), num_rows, out);
  }

  void sample(Rows logits, int num_rows, int num_tokens, const RowSampling* row_params,
                     int32_t* tokens) {
    const int padded = round_up(num_tokens, kSamplerRun);
    const Rows copies = sampler_memory_.rows(threads_.size(), 2 * padded);
    threads_.run(num_rows, [&](int row, int thread) {
      float* copy = copies[thread];
      std::fill(std::copy_n(logits[row], num_tokens, copy), copy + padded, kLowest);
      tokens[row] = sample_row({copy, size_t(padded)}, row_params[row], copy + padded);
    });
  }

 private:
  // Sets up what all layers share for this batch: buffers, RoPE angles and attention tiles.
  void prepare(const Batch& batch) {
    const int num_rows = batch.num_rows(), half = model_.head_dim / 2;
    const int qkv_size = (model_.num_heads + 2 * model_.num_kv_heads) * model_.head_dim;
    qkv_ = qkv_memory_.rows(num_rows, qkv_size + kPairWidth);  // Tiles store whole panels.
    attended_ = attended_memory_.rows(num_rows, model_.num_heads * model_.head_dim);
    log_sums_ = log_sum_memory_.rows(num_rows, model_.num_heads);
    cos_sin_ = cos_sin_memory_.rows(num_rows, model_.head_dim);
    each_row(threads_, model_.rope_frequencies ? num_rows : 0, [&](int row) {
      for (int i = 0; i < half; ++i) {
        const double angle = float(batch.positions[row]) * model_.rope_frequencies[i];
        cos_sin_[row][i] = float(std::cos(angle)) * model_.rope_scale;
        cos_sin_[row][half + i] = float(std::sin(angle)) * model_.rope_scale;
      }
    });
    attention_.prepare(batch);
    sequence_of_row_.clear();
    for (int sequence = 0; sequence < batch.num_sequences; ++sequence) {
      sequence_of_row_.resize(batch.row_starts[sequence + 1], sequence);
    }
  }

  void project_qkv(const Batch& batch, int layer, Rows hidden) {
    const Layer& weights = model_.layers[layer];
    const int num_rows = batch.num_rows(), dim = model_.head_dim;
    const Rows x = normed(hidden, num_rows, weights.attention_norm);
    int column = 0;
    for (const Matrix& part : weights.qkv) {
      if (part.panels) store_product(part, x, num_rows, qkv_.from(0, column));
      column += part.width;
    }
    with_type(model_.pool.dtype, [&]<class T>() {
      each_row(threads_, num_rows, [&](int row) {
        for (int head = 0; head < model_.num_heads + model_.num_kv_heads; ++head) {
          float* values = qkv_[row] + head * dim;
          const Norm norm = head < model_.num_heads ? weights.query_norm : weights.key_norm;
          if (norm.weight) normalize(model_, norm, values, dim, values);
          if (model_.rope_frequencies) rotate(values, cos_sin_[row], dim / 2);
        }
        if (!batch.is_written(row)) return;
        const float* keys = qkv_[row] + model_.num_heads * dim;
        const float* values = keys + model_.num_kv_heads * dim;
        for (int head = 0; head < model_.num_kv_heads; ++head) {
          const KvView<T> kv(model_, batch.block_table(sequence_of_row_[row]), layer, head);
          kv.write(batch.end_of_view(row) - 1, keys + head * dim, values + head * dim);
        }
      });
    });
  }

  void feed_forward(const Layer& weights, int num_rows, Rows hidden) {
    const Rows wide = wide_memory_.rows(num_rows, weights.down.depth + kPairWidth);
    project_up(weights, normed(hidden, num_rows, weights.mlp_norm), num_rows, wide);
    keep_residual(hidden, num_rows, weights.mlp_norm);
    add_product(weights.down, wide, num_rows, hidden);
  }

  // The MLP's gate and up projections, and its activation.
  void project_up(const Layer& weights, Rows x, int num_rows, Rows out) {
    const Activation kind = model_.activation;
    if (weights.gate_up.panels) {
      return multiplier_.run(weights.gate_up, x, num_rows, [=](int row, int panel, Pair sums) {
        store(out[row] + panel * kLanes, activate(kind, sums.low) * sums.high);
      });
    }
    const Matrix& activated = weights.gate.panels ? weights.gate : weights.up;
    multiplier_.run(activated, x, num_rows, [=](int row, int panel, Pair sums) {
      store(out[row] + panel * kPairWidth, Pair{activate(kind, sums.low), activate(kind, sums.high)});
    });
    if (!weights.gate.panels) return;
    multiplier_.run(weights.up, x, num_rows, [out](int row, int panel, Pair sums) {
      float* at = out[row] + panel * kPairWidth;
      store(at, Pair{load(at) * sums.low, load(at + kLanes) * sums.high});
    });
  }

  void store_product(const Matrix& matrix, Rows x, int num_rows, Rows out) {
    multiplier_.run(matrix, x, num_rows, [out](int row, int panel, Pair sums) {
      store(out[row] + panel * kPairWidth, sums);
    });
  }

  void add_product(const Matrix& matrix, Rows x, int num_rows, Rows out) {
    multiplier_.run(matrix, x, num_rows, [out](int row, int panel, Pair sums) {
      float* at = out[row] + panel * kPairWidth;
      store(at, load_pair(at) + sums);
    });
  }

  Rows normed(Rows hidden, int num_rows, Norm norm) {
    if (!norm.weight) return hidden;
    const Rows out = normed_memory_.rows(num_rows, model_.hidden_size);
    each_row(threads_, num_rows,
             [&](int row) { normalize(model_, norm, hidden[row], model_.hidden_size, out[row]); });
    return out;
  }

  // Turns `hidden` into the residual that a block's output is added to. This is done late, so that
  // the last layer's QKV stage can run twice.
  void keep_residual(Rows hidden, int num_rows, Norm norm) {
    if (!model_.keeps_residual) {
      for (int row = 0; row < num_rows; ++row) std::fill_n(hidden[row], model_.hidden_size, 0.0f);
    } else if (model_.is_post_norm && norm.weight) {
      each_row(threads_, num_rows, [&](int row) {
        normalize(model_, norm, hidden[row], model_.hidden_size, hidden[row]);
      });
    }
  }

  const Model model_;
  ThreadPool threads_;
  Multiplier multiplier_{threads_};
  BatchAttention attention_{model_, threads_};
  Scratch normed_memory_, qkv_memory_, attended_memory_, wide_memory_, cos_sin_memory_,
      log_sum_memory_, sampler_memory_;
  Rows qkv_ = {}, attended_ = {}, log_sums_ = {}, cos_sin_ = {};
  std::vector<int> sequence_of_row_;
  std::atomic<int64_t> num_stages_run_ = 0;
};

}  // namespace baton
