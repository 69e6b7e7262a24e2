"""The activations' curves, for use inside kernels. Comparisons are written so that NaN passes."""

import triton
import triton.language as tl


@triton.jit
def value_and_backward(z, gradient, clamp, CURVE: tl.constexpr):
    """curve(min(z, clamp)), and z's gradient from the curve's. `clamp` may be None."""
    if clamp is not None:
        is_clamped = z > clamp
        z = tl.where(is_clamped, clamp, z)
    if CURVE == "relu":
        value = tl.where(z < 0, 0.0, z)
        dz = tl.where(z <= 0, 0.0, gradient)
    elif CURVE == "relu2":
        value = tl.where(z < 0, 0.0, z * z)
        dz = tl.where(z <= 0, 0.0, 2 * z * gradient)
    elif CURVE == "gelu":
        share = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        value = z * share
        dz = gradient * (share + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
    else:
        # The others are z * sigmoid(u); `growth` is z * du/dz.
        if CURVE == "tanh_gelu":
            u = 1.5957691216057308 * z * (1 + 0.044715 * z * z)
            growth = 1.5957691216057308 * z * (1 + 0.134145 * z * z)
        elif CURVE == "quick_gelu":
            u = 1.702 * z
            growth = u
        else:
            tl.static_assert(CURVE == "silu")
            u = z
            growth = z
        share = 1 / (1 + tl.exp(-u))
        value = z * share
        dz = gradient * share * (1 + growth * (1 - share))
    if clamp is not None:
        dz = tl.where(is_clamped, 0.0, dz)
    return value, dz


@triton.jit
def up_factor(up, clamp, offset):
    if clamp is not None:
        up = tl.where(up > clamp, clamp, tl.where(up < -clamp, -clamp, up))
    return up + offset
