// A model's stages, with the threads and scratch memory that they run on.
#pragma once

#include <atomic>
#include <vector>

#include "attender.h"
#include "matmul.h"
#include "sampler.h"
#include "scratch.h"

namespace baton {

// `row` is padded with zeros to a whole vector.
inline void rms_norm(const float* row, const float* weight, int size, float eps, float* to) {
  Vec squares = {};
  for (int at = 0; at < size; at += kLanes) squares = fma(load(row + at), load(row + at), squares);
  const float scale = 1 / std::sqrt(sum_of_lanes(squares) / size + eps);
  for (int at = 0; at < size; ++at) to[at] = row[at] * scale * weight[at];
}

// Rotates element i with element i + half, given `half` cosines and then `half` sines.
inline void rotate(float* __restrict head, const float* __restrict turn, int half) {
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * turn[i] - second * turn[half + i];
    head[half + i] = second * turn[i] + first * turn[half + i];
  }
}

// Rows of `hidden` are the residual stream, padded with zeros to whole panels.
class Runner {
 public:
  Runner(const Model& model, int num_threads) : model_(model), threads_(num_threads) {}

  void embed(const int32_t* tokens, int num_rows, Rows hidden) {
    each_row(threads_, num_rows,
             [&](int row) { unpack_column(model_.embedding, tokens[row], hidden[row]); });
  }

  void run(const Batch& batch, Rows hidden, int first_stage, int end_stage) {
    prepare(batch);
    for (int stage = first_stage; stage < end_stage; ++stage) {
      const int layer = stage / kStagesPerLayer;
      switch (stage % kStagesPerLayer) {
        case kQkv:
          project_qkv(batch, layer, hidden);
          break;
        case kAttention:
          attender_.run(batch, layer, qkv_, attended_);
          break;
        case kOutput:
          add_product(model_.layers[layer].output, attended_, batch.num_rows(), hidden);
          break;
        case kMlp:
          feed_forward(model_.layers[layer], batch.num_rows(), hidden);
          break;
      }
      num_stages_run_.fetch_add(1, std::memory_order_relaxed);
    }
  }

  // Any thread may ask.
  int64_t num_stages_run() const { return num_stages_run_.load(std::memory_order_relaxed); }

  void logits(Rows hidden, int num_rows, Rows out) {
    store_product(model_.head, normed(hidden, num_rows, model_.final_norm), num_rows, out);
  }

  void choose_tokens(Rows logits, int num_rows, int num_tokens, const Choice* choices,
                     int32_t* tokens) {
    const int padded = round_up(num_tokens, kSamplerRun);
    const Rows copies = sampler_memory_.rows(threads_.size(), 2 * padded);
    threads_.run(num_rows, [&](int row, int thread) {
      float* copy = copies[thread];
      std::fill(std::copy_n(logits[row], num_tokens, copy), copy + padded, kLowest);
      tokens[row] = choose({copy, size_t(padded)}, choices[row], copy + padded);
    });
  }

 private:
  // What every layer of a batch shares.
  void prepare(const Batch& batch) {
    const int num_rows = batch.num_rows(), half = model_.head_dim / 2;
    qkv_ = qkv_memory_.rows(num_rows, model_.layers[0].qkv.num_panels * kPairWidth);
    attended_ = attended_memory_.rows(num_rows, model_.num_heads * model_.head_dim);
    turns_ = turn_memory_.rows(num_rows, model_.head_dim);
    each_row(threads_, num_rows, [&](int row) {
      for (int i = 0; i < half; ++i) {
        const double angle = float(batch.positions[row]) * model_.rope_frequencies[i];
        turns_[row][i] = float(std::cos(angle)) * model_.rope_scale;
        turns_[row][half + i] = float(std::sin(angle)) * model_.rope_scale;
      }
    });
    attender_.prepare(batch);
    sequence_of_row_.clear();
    for (int sequence = 0; sequence < batch.num_sequences; ++sequence) {
      sequence_of_row_.resize(batch.row_starts[sequence + 1], sequence);
    }
  }

  void project_qkv(const Batch& batch, int layer, Rows hidden) {
    const Layer& weights = model_.layers[layer];
    const int num_rows = batch.num_rows(), dim = model_.head_dim;
    store_product(weights.qkv, normed(hidden, num_rows, weights.attention_norm), num_rows, qkv_);
    with_type(model_.pool.dtype, [&]<class T>() {
      each_row(threads_, num_rows, [&](int row) {
        for (int head = 0; head < model_.num_heads + model_.num_kv_heads; ++head) {
          rotate(qkv_[row] + head * dim, turns_[row], dim / 2);
        }
        const float* keys = qkv_[row] + model_.num_heads * dim;
        const float* values = keys + model_.num_kv_heads * dim;
        for (int head = 0; head < model_.num_kv_heads; ++head) {
          const KvView<T> kv(model_, batch.block_table(sequence_of_row_[row]), layer, head);
          kv.write(batch.positions[row], keys + head * dim, values + head * dim);
        }
      });
    });
  }

  void feed_forward(const Layer& weights, int num_rows, Rows hidden) {
    const Rows gated = gated_memory_.rows(num_rows, weights.gate_up.num_panels * kLanes);
    multiplier_.run(weights.gate_up, normed(hidden, num_rows, weights.mlp_norm), num_rows,
                    [gated](int row, int panel, Pair sums) {
                      store(gated[row] + panel * kLanes, silu(sums.low) * sums.high);
                    });
    add_product(weights.down, gated, num_rows, hidden);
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

  Rows normed(Rows hidden, int num_rows, const float* weight) {
    const Rows out = normed_memory_.rows(num_rows, model_.hidden_size);
    each_row(threads_, num_rows, [&](int row) {
      rms_norm(hidden[row], weight, model_.hidden_size, model_.norm_eps, out[row]);
    });
    return out;
  }

  const Model model_;
  ThreadPool threads_;
  Multiplier multiplier_{threads_};
  Attender attender_{model_, threads_};
  Scratch normed_memory_, qkv_memory_, attended_memory_, gated_memory_, turn_memory_,
      sampler_memory_;
  Rows qkv_ = {}, attended_ = {}, turns_ = {};
  std::vector<int> sequence_of_row_;
  std::atomic<int64_t> num_stages_run_ = 0;
};

}  // namespace baton
