// Runs the kernels with no Python, so that an emulator can. `test_arm.py` writes its input.
// With any argument, it only prints the processor's level.
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "library.cpp"

namespace {

// Nothing is freed: the process is short.
template <class T>
T* zeros(size_t count) {
  return new T[count]();
}

template <class T>
T* take(size_t count) {
  T* values = zeros<T>(count);
  if (std::fread(values, sizeof(T), count, stdin) != count) std::abort();
  return values;
}

struct Header {
  int32_t num_layers, vocab_size, hidden_size, mlp_size, num_heads, num_kv_heads, head_dim;
  DType saved, packed, kv;
  int32_t num_threads, num_tokens, num_cuts;
  int32_t group_size;  // 0 for weights that are saved as floats.
  float norm_eps;
  int8_t levels[16];
};

// `place(row)` is the output column of each row that is read.
template <class Place>
Matrix take_matrix(const Header& header, int num_rows, int depth, Place place) {
  std::vector<int32_t> columns;
  for (int row = 0; row < num_rows; ++row) columns.push_back(place(row));
  const int num_panels = columns.back() / kPairWidth + 1;
  Matrix matrix = {.panels = zeros<char>(num_panels * baton_panel_bytes(header.packed, depth)),
                   .num_panels = num_panels,
                   .width = columns.back() + 1,
                   .depth = depth,
                   .dtype = header.packed};
  std::copy_n(header.levels, 16, matrix.levels);
  if (header.group_size) {
    const int num_groups = num_rows * ceil_div(depth, header.group_size);
    const Codes source = {take<int8_t>(num_rows * depth), take<float>(num_groups),
                          take<float>(num_groups)};
    baton_pack_codes(&source, columns.data(), num_rows, &matrix);
  } else {
    const char* source = take<char>(num_rows * depth * (header.saved == DType::kFloat32 ? 4 : 2));
    baton_pack(source, header.saved, columns.data(), num_rows, &matrix);
  }
  return matrix;
}

Model take_model(const Header& h) {
  const auto paired = [&](int row) {
    const int index = row % h.mlp_size;
    return index + index / kLanes * kLanes + row / h.mlp_size * kLanes;
  };
  const std::identity in_order;
  const int qkv_size = (h.num_heads + 2 * h.num_kv_heads) * h.head_dim;
  Layer* layers = zeros<Layer>(h.num_layers);
  for (Layer& layer : std::span(layers, h.num_layers)) {
    layer = {.attention_norm = {take<float>(h.hidden_size)},
             .mlp_norm = {take<float>(h.hidden_size)},
             .qkv = {take_matrix(h, qkv_size, h.hidden_size, in_order)},
             .output = take_matrix(h, h.hidden_size, h.num_heads * h.head_dim, in_order),
             .gate_up = take_matrix(h, 2 * h.mlp_size, h.hidden_size, paired),
             .down = take_matrix(h, h.hidden_size, h.mlp_size, in_order)};
  }
  const Matrix embedding = take_matrix(h, h.vocab_size, h.hidden_size, in_order);
  const int token_size = h.num_layers * h.num_kv_heads * 2 * h.head_dim;
  const KvPool pool = {zeros<float>(round_up(h.num_tokens, 16) * token_size + kLanes), 16, h.kv};
  return {layers,
          {take<float>(h.hidden_size)},
          take<float>(h.head_dim / 2),
          embedding,
          {},
          embedding,
          pool,
          h.num_layers,
          h.hidden_size,
          h.num_heads,
          h.num_kv_heads,
          h.head_dim,
          h.norm_eps,
          1,
          NormKind::kRms,
          Activation::kSilu,
          false,
          true};
}

Rows padded_rows(int num_rows, int width) {
  return {zeros<float>(num_rows * round_up(width, kPairWidth)), round_up(width, kPairWidth)};
}

}  // namespace

// Writes the logits before each cut, and then the tokens chosen from them.
int main(int num_arguments, char**) {
  if (num_arguments > 1) return std::printf("%d\n", baton_processor_level()) < 0;
  const Header h = *take<Header>(1);
  const Model model = take_model(h);
  const int32_t *tokens = take<int32_t>(h.num_tokens), *cuts = take<int32_t>(h.num_cuts);
  std::vector<int32_t> counting(h.num_tokens), chosen(h.num_cuts);
  std::iota(counting.begin(), counting.end(), 0);

  Runner* runner = baton_open(&model, h.num_threads);
  const Rows logits = padded_rows(h.num_cuts, h.vocab_size);
  for (int cut = 0, start = 0; cut < h.num_cuts; start = cuts[cut++]) {
    const int num_rows = cuts[cut] - start;
    const int32_t row_starts[] = {0, num_rows}, block_starts[] = {0, ceil_div(h.num_tokens, 16)};
    const Batch batch = {&counting[start], row_starts, counting.data(), block_starts, nullptr, 1};
    const Rows hidden = padded_rows(num_rows, h.hidden_size);
    const Rows last = hidden.from(num_rows - 1), out = logits.from(cut);
    baton_embed(runner, tokens + start, batch.positions, num_rows, &hidden);
    baton_run(runner, &batch, &hidden, 0, h.num_layers * kStagesPerLayer);
    baton_logits(runner, &last, 1, &out);
    std::fwrite(out.data, sizeof(float), h.vocab_size, stdout);
  }
  baton_choose(runner, &logits, h.num_cuts, h.vocab_size, take<RowSampling>(h.num_cuts), chosen.data());
  std::fwrite(chosen.data(), sizeof(int32_t), h.num_cuts, stdout);
  baton_close(runner);
}
