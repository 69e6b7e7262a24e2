// Activations and their derivatives, good to a few units of fp32 rounding. NaN passes through.
#pragma once

#include "convert.h"

namespace moe {
namespace {

MOE_INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// e^x for x <= 0, flushed to zero before it gets subnormal, which would be slow.
MOE_INLINE Floats exp_of_negative(Floats x) {
  const Ints vanishes = x < -80.0f;
  x = vanishes ? Floats{} : x;
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
  const Floats power = shifted - 0x1.8p23f;
  Floats rest = multiply_add(power, splat(-0.693359375f), x);
  rest = multiply_add(power, splat(2.12194440e-4f), rest);
  Floats series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = multiply_add(series, rest, splat(term));
  return vanishes ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

struct Curve {
  Floats value, slope;
};

// x * sigmoid(inner), where x * d(inner)/dx is `stretch`.
MOE_INLINE Curve sigmoid_weighted(Floats x, Floats inner, Floats stretch) {
  const Floats decay = exp_of_negative(-absolute(inner));
  const Floats sigmoid = (inner < 0 ? decay : splat(1)) / (1 + decay);
  return {x * sigmoid, multiply_add(stretch * sigmoid, 1 - sigmoid, sigmoid)};
}

MOE_INLINE Curve tanh_gelu(Floats x) {
  const Floats linear = 1.59576912f * x, cubic = 0.044715f * x * x * linear;
  return sigmoid_weighted(x, linear + cubic, linear + 3 * cubic);
}

// The normal tail is formula 7.1.26 of Abramowitz and Stegun: absolute error below 1e-7.
MOE_INLINE Curve gelu(Floats x) {
  const Floats bell = exp_of_negative(-0.5f * x * x);
  const Floats t = 1 / multiply_add(absolute(x), splat(0.3275911f * 0.70710678f), splat(1));
  Floats series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = multiply_add(series, t, splat(term));
  const Floats tail = 0.5f * series * t * bell, below = x < 0 ? tail : 1 - tail;
  return {x * below, multiply_add(x * 0.39894228f, bell, below)};
}

MOE_INLINE Curve evaluate(Function function, Floats x) {
  if (function == Function::silu) return sigmoid_weighted(x, x, x);
  if (function == Function::gelu) return gelu(x);
  if (function == Function::quick_gelu) return sigmoid_weighted(x, 1.702f * x, 1.702f * x);
  if (function == Function::tanh_gelu) return tanh_gelu(x);
  const Floats positive = x < 0 ? Floats{} : x;
  if (function == Function::relu2) return {positive * positive, 2 * positive};
  return {positive, x <= 0 ? Floats{} : splat(1)};
}

struct Activated {
  Floats value, by_gate, by_up;  // the activation and its partial derivatives
};

// `up` is ignored by an ungated activation.
MOE_INLINE Activated activate(const Activation& activation, Floats gate, Floats up) {
  const Floats limit = splat(activation.clamp);
  Curve curve = evaluate(activation.function, gate > limit ? limit : gate);
  curve.slope = gate > limit ? Floats{} : curve.slope;
  if (!activation.gated) return {curve.value, curve.slope, Floats{}};
  const Floats factor = (up > limit ? limit : up < -limit ? -limit : up) + activation.offset;
  return {curve.value * factor, curve.slope * factor,
          absolute(up) > limit ? Floats{} : curve.value};
}

// Calls use(activate), with a function of gate and up. SwiGLU gets a loop without branches.
template <class Use>
MOE_INLINE void with_activation(const Activation& activation, Use use) {
  if (activation.function != Function::silu || !activation.gated || activation.clamp != INFINITY ||
      activation.offset != 0)
    return use([activation](Floats gate, Floats up)
                   __attribute__((always_inline)) { return activate(activation, gate, up); });
  use([](Floats gate, Floats up) __attribute__((always_inline)) {
    const Curve curve = sigmoid_weighted(gate, gate, gate);
    return Activated{curve.value * up, curve.slope * up, curve.value};
  });
}

}  // namespace
}  // namespace moe
