// isa/avx_vnni.cpp with vpdpbusd in its other encoding, which CPUs with AVX-512 VNNI run.
#define MOE_VNNI 1
#define MOE_VNNI_ENCODING "evex"
#include "isa/avx2.h"

extern const moe::Kernels avx_vnni_as_evex = moe::kKernels;
