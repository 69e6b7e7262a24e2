// AVX2 with AVX-VNNI: Alder Lake, Zen 5 and later.
#define MOE_VNNI 1
#define MOE_VNNI_ENCODING "vex"
#include "avx2.h"

const moe::Kernels moe::avx_vnni = moe::kKernels;
