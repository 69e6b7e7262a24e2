// AVX2 alone: Haswell, Zen and later.
#define MOE_VNNI 0
#include "avx2.h"

const moe::Kernels moe::avx2 = moe::kKernels;
