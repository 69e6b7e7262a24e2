// AVX-512 with VNNI and BF16: Zen 4, Sapphire Rapids and later.
#define MOE_VNNI 1
#define MOE_MULTIPLIES_BF16 1
#include "avx512.h"

const moe::Kernels moe::avx512_bf16 = moe::kKernels;
