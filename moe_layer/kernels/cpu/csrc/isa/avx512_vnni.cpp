// AVX-512 with VNNI: Cascade Lake, Ice Lake.
#define MOE_VNNI 1
#define MOE_MULTIPLIES_BF16 0
#include "avx512.h"

const moe::Kernels moe::avx512_vnni = moe::kKernels;
