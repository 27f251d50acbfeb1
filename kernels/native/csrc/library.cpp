// The C interface, loaded through ctypes: it needs neither Python's headers nor the GIL.
#include <new>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "runner.h"

#define BATON_EXPORT extern "C" [[gnu::visibility("default")]]

using namespace baton;

namespace {

// No exception may cross into Python. Returns whether there was enough memory.
template <class Body>
bool guarded(Body body) {
  try {
    body();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// How long a worker keeps its cores after a call: until the step's next call, or after sampling,
// until the next step is likely to begin.
constexpr int64_t kCallGapNs = 1'000'000, kStepGapNs = 3'000'000;

template <class Body>
bool compute(Runner* runner, int64_t linger_ns, Body body) {
  const bool succeeded = guarded(body);
  runner->cores().release(linger_ns);
  return succeeded;
}

}  // namespace

// The widest instruction set that this CPU runs, as an index into `INSTRUCTION_SETS` in `build.py`.
// Call it in the portable library, since any code in the others may be illegal on this CPU.
BATON_EXPORT int32_t baton_processor_level() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return 1;
    return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return 1;
#endif
  return 0;
}

BATON_EXPORT int32_t baton_lanes() { return kLanes; }

BATON_EXPORT int64_t baton_panel_bytes(DType dtype, int32_t depth) {
  int64_t num_bytes = 0;
  with_panels(dtype, [&]<class Panels>() { num_bytes = Panels::panel_bytes(depth); });
  return num_bytes;
}

BATON_EXPORT void baton_pack(const void* source, DType dtype, const int32_t* columns, int32_t count,
                             const Matrix* to) {
  with_type(dtype, [&]<class From>() {
    pack_floats(static_cast<const From*>(source), columns, count, *to);
  });
}

BATON_EXPORT void baton_pack_codes(const Codes* source, const int32_t* columns, int32_t count,
                                   const Matrix* to) {
  pack_codes(*source, columns, count, *to);
}

BATON_EXPORT Runner* baton_open(const Program* program, int32_t num_threads) {
  Runner* runner = nullptr;
  guarded([&] { runner = new Runner(*program, num_threads); });
  return runner;
}

BATON_EXPORT void baton_share_cores(Runner* runner, const CoreTable* table) {
  runner->cores().join(*table);
}

BATON_EXPORT void baton_close(Runner* runner) { delete runner; }

BATON_EXPORT bool baton_run(Runner* runner, const Step* step, int32_t first_op, int32_t end_op) {
  return compute(runner, kCallGapNs, [&] { runner->run(*step, {first_op, end_op}); });
}

BATON_EXPORT int64_t baton_ops_run(const Runner* runner) { return runner->num_ops_run(); }

BATON_EXPORT bool baton_choose(Runner* runner, const Rows* logits, int32_t num_rows,
                               int32_t num_tokens, const RowSampling* row_params, int32_t* tokens) {
  return compute(runner, kStepGapNs,
                 [&] { runner->sample(*logits, num_rows, num_tokens, row_params, tokens); });
}
