// Compiled for the oldest CPU of its architecture. MOE_HAS_... says what the compiler could build.
#include "instruction_sets.h"

#if defined(MOE_HAS_AVX_VNNI)
#include <cpuid.h>
#elif defined(MOE_HAS_NEON_DOT) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(MOE_HAS_NEON_DOT)
#include <sys/auxv.h>
#endif

namespace moe {
namespace {

#ifdef MOE_HAS_AVX_VNNI
// Clang's __builtin_cpu_supports learnt this name long after its assembler learnt the instruction.
bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}
#endif

#ifdef MOE_HAS_NEON_DOT
struct ArmExtensions {
  bool dot, i8mm;
};

ArmExtensions arm_extensions() {
#ifdef __APPLE__
  const auto has = [](const char* name) {
    int value = 0;
    std::size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_I8MM")};
#else
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older C libraries do not name.
  constexpr unsigned long kDot = 1 << 20, kI8mm = 1 << 13;
  return {(getauxval(AT_HWCAP) & kDot) != 0, (getauxval(AT_HWCAP2) & kI8mm) != 0};
#endif
}
#endif

}  // namespace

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
#ifdef MOE_HAS_AVX_VNNI
  if (has_avx2 && has_avx_vnni()) sets.push_back({"avx_vnni", &avx_vnni});
#endif
  if (has_avx512) sets.push_back({"avx512", &avx512});
  if (has_avx2) sets.push_back({"avx2", &avx2});
#endif
#ifdef MOE_HAS_NEON_DOT
  const ArmExtensions has = arm_extensions();
#ifdef MOE_HAS_NEON_I8MM
  if (has.dot && has.i8mm) sets.push_back({"neon_i8mm", &neon_i8mm});
#endif
  if (has.dot) sets.push_back({"neon_dot", &neon_dot});
#endif
  sets.push_back({"portable", &portable});
  return sets;
}

}  // namespace moe
