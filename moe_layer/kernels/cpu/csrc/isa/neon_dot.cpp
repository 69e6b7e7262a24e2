// NEON with dot products: Cortex-A76, Neoverse N1, Apple M1 and later.
#define MOE_MULTIPLIES_INT8_MATRICES 0
#include "neon.h"
// The loops come after the primitives.
#include "../kernels.h"

const moe::Kernels moe::neon_dot = moe::kKernels;
