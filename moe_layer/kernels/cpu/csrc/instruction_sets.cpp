#include "instruction_sets.h"

namespace moe {

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef MOE_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = __builtin_cpu_supports("avx512bf16");
  if (has_avx512 && has_vnni && has_bf16) sets.push_back({"avx512_bf16", &avx512_bf16});
  if (has_avx512 && has_vnni) sets.push_back({"avx512_vnni", &avx512_vnni});
  if (has_avx512) sets.push_back({"avx512", &avx512});
  if (has_avx2) sets.push_back({"avx2", &avx2});
#endif
  sets.push_back({"portable", &portable});
  return sets;
}

}  // namespace moe
