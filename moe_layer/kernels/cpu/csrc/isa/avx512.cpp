// AVX-512 F, BW, DQ and VL alone: Skylake.
#define MOE_VNNI 0
#define MOE_MULTIPLIES_BF16 0
#include "avx512.h"

const moe::Kernels moe::avx512 = moe::kKernels;
