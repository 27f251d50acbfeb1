// Mixtures of experts. A step's rows are grouped by expert, so each expert in use is read once, and
// the others not at all. A row's results are added in the order of its own choices.
#pragma once

#include "matmul.h"

namespace baton {

// Whatever the scores are, the chosen experts are valid and distinct. One NaN spoils all weights.
inline void route(const RouteOp& op, const float* scores, float* chosen, float* weights) {
  for (int expert = 0; expert < op.num_experts; ++expert) {  // An insertion sort of the best.
    int place = std::min(expert, op.num_chosen);
    for (; place > 0 && scores[expert] > scores[int(chosen[place - 1])]; --place) {
      if (place < op.num_chosen) chosen[place] = chosen[place - 1];
    }
    if (place < op.num_chosen) chosen[place] = float(expert);
  }
  const float peak = scores[int(chosen[0])];
  float total = 0;
  for (int i = 0; i < op.num_chosen; ++i) {
    total += weights[i] = exp(broadcast(scores[int(chosen[i])] - peak))[0];
  }
  float total_of_all = 0;
  for (int at = 0; at < op.num_experts; at += kLanes) {
    const Vec terms = exp(load(scores + at) - peak);
    for (int i = 0; i < std::min(kLanes, op.num_experts - at); ++i) total_of_all += terms[i];
  }
  total = op.renormalizes ? total + total_of_all * 0 : total_of_all;
  for (int i = 0; i < op.num_chosen; ++i) {
    weights[i] = weights[i] / total * (op.expert_scales ? op.expert_scales[int(chosen[i])] : 1);
  }
}

class ExpertMixer {
 public:
  ExpertMixer(ThreadPool& threads, Multiplier& multiplier)
      : threads_(threads), multiplier_(multiplier) {}

  struct Operands {
    Rows out, x, chosen, weights, residual;
  };

  void run(const ExpertsOp& op, Operands rows, int num_rows) {
    group_by_expert(op, rows.chosen, num_rows);
    const Matrix& down = *op.experts[0].down;
    const int num_places = num_rows * op.num_chosen;
    const Rows inner = inner_memory_.rows(num_places, round_up(down.depth, kPairWidth));
    const Rows results = result_memory_.rows(num_places, round_up(down.width, kPairWidth));
    const MatmulInput x = {rows.x, num_rows, row_of_place_.data()};

    multiply(op, x, [&](const Expert& e, Range places) { return Matmul{e.gate, places, inner}; });
    multiply(op, x, [&](const Expert& e, Range places) {
      return Matmul{e.up, places, inner, e.gate ? inner : Rows{}, {}, op.activation};
    });
    multiply(op, {inner, num_places},
             [&](const Expert& e, Range places) { return Matmul{e.down, places, results}; });

    each_row(threads_, num_rows, [&](int row) {
      const int* places = &place_of_choice_[row * op.num_chosen];
      for (int at = 0; at < down.width; at += kLanes) {
        Vec sum = {};
        for (int i = 0; i < op.num_chosen; ++i) {
          sum = fma(load(results[places[i]] + at), broadcast(rows.weights[row][i]), sum);
        }
        sum *= op.scale;
        store(rows.out[row] + at, rows.residual.data ? load(rows.residual[row] + at) + sum : sum);
      }
    });
  }

 private:
  // A counting sort, which gives each choice of each row a place among its expert's rows.
  void group_by_expert(const ExpertsOp& op, Rows chosen, int num_rows) {
    const int count = num_rows * op.num_chosen;
    const auto expert_of = [&](int i) { return int(chosen[i / op.num_chosen][i % op.num_chosen]); };
    places_.assign(op.num_experts, {0, 0});
    for (int i = 0; i < count; ++i) ++places_[expert_of(i)].end;
    for (int start = 0; Range & places : places_) {
      start += std::exchange(places, {start, start}).end;
    }
    row_of_place_.resize(count);
    place_of_choice_.resize(count);
    for (int i = 0; i < count; ++i) {
      place_of_choice_[i] = places_[expert_of(i)].end++;
      row_of_place_[place_of_choice_[i]] = i / op.num_chosen;
    }
  }

  // Runs `matmul_of(expert, places)` for each expert that has rows, and that has such a matrix.
  template <class MatmulOf>
  void multiply(const ExpertsOp& op, MatmulInput input, MatmulOf matmul_of) {
    matmuls_.clear();
    for (int expert = 0; expert < op.num_experts; ++expert) {
      const Matmul matmul = matmul_of(op.experts[expert], places_[expert]);
      if (matmul.matrix && matmul.rows.size()) matmuls_.push_back(matmul);
    }
    multiplier_.run(matmuls_, input);
  }

  ThreadPool& threads_;
  Multiplier& multiplier_;
  std::vector<Range> places_;  // Of each expert.
  std::vector<int> row_of_place_, place_of_choice_;
  std::vector<Matmul> matmuls_;
  Scratch inner_memory_, result_memory_;
};

}  // namespace baton
