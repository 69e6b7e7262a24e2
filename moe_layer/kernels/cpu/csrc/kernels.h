// Included by each file in isa/, after it has defined its vector primitives.
#pragma once

#include "experts.h"
#include "instruction_sets.h"
#include "int8_weight_gradient.h"
#include "peak.h"
#include "sum_rows.h"

namespace moe {
namespace {

constexpr Kernels kKernels{
    MOE_MULTIPLIES_BF16,
    kPanelWidth,
    quantize,
    dequantize,
    sum_rows,
    pack,
    matmul,
    matmul_sum,
    gate_up,
    down_backward,
    gating_backward,
    weight_gradient,
    int8_weight_gradient,
    multiply_at_peak,
};

}  // namespace
}  // namespace moe
