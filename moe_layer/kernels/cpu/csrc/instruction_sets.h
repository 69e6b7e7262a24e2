// The kernels that were compiled, and which of them this CPU runs.
#pragma once

#include <string>
#include <vector>

#include "api.h"

namespace moe {

// Each is defined by its namesake in isa/, if CMakeLists.txt compiles that.
extern const Kernels portable, avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, neon_dot,
    neon_i8mm;

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this CPU runs, fastest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace moe
