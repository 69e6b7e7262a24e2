"""What Transformer Engine's Python asks of its compiled extension, in plain torch.

Of FP8 it has the two recipes with one scale for a tensor: current and delayed scaling.
"""

import enum

import torch

DType = enum.IntEnum(
    "DType", "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat4E2M1"
)
FP8FwdTensors = enum.IntEnum(
    "FP8FwdTensors",
    [f"GEMM{gemm}_{role}" for gemm in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")],
    start=0,
)
FP8BwdTensors = enum.IntEnum(
    "FP8BwdTensors",
    [f"GRAD_{role}{gemm}" for gemm in (1, 2, 3) for role in ("OUTPUT", "INPUT")],
    start=0,
)
_TORCH_DTYPES = {
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}


def get_num_cublas_streams():
    return 1


def get_cudnn_version():
    return 91000


def get_cublasLt_version():
    return 130000


def _before_rounding(x):
    """For a test to replace."""
    return x


@torch.no_grad()
def quantize(x, quantizer, out=None, noop=None):
    from transformer_engine.pytorch import Float8Quantizer, Float8Tensor, Float8TensorStorage

    if quantizer is None:
        return x
    x, dtype = _before_rounding(x), _TORCH_DTYPES[quantizer.dtype]
    limit, amax = torch.finfo(dtype).max, x.abs().max().float() if x.numel() else torch.zeros(())
    if isinstance(quantizer, Float8Quantizer):  # delayed scaling
        quantizer.amax.clamp_(min=amax)
        scale = quantizer.scale.view(1)
    else:
        scale = torch.where(amax > 0, limit / amax, 1).view(1)
    data = (x.float() * scale).clamp(-limit, limit).to(dtype).view(torch.uint8)
    if out is not None:
        out._data.copy_(data)
        out._scale_inv.copy_(1 / scale)
        return out
    fields = {"data": data, "fp8_scale_inv": 1 / scale, "fp8_dtype": quantizer.dtype}
    if quantizer.internal:
        return Float8TensorStorage(**fields, data_transpose=None, quantizer=quantizer)
    return Float8Tensor(shape=x.shape, dtype=x.dtype, **fields, quantizer=quantizer)


def dequantize(x, dtype=DType.kFloat32):
    if not hasattr(x, "_scale_inv"):
        return x
    values = x._data.view(_TORCH_DTYPES[x._fp8_dtype]).float()
    return (values * x._scale_inv).to(_TORCH_DTYPES[dtype])


def split_quantize(x, sizes, quantizers):
    return list(map(quantize, x.split(sizes), quantizers))


def fused_amax_and_scale_update_after_reduction(amaxes, histories, scales, _, dtype, margin):
    for history, scale, amax in zip(
        histories, scales, amaxes.split([len(scale) for scale in scales]), strict=True
    ):
        history[0] = amax
        largest = history.amax(0)
        limit = torch.finfo(_TORCH_DTYPES[dtype]).max / 2**margin
        scale.copy_(torch.where(largest > 0, limit / largest, scale))
        history.copy_(history.roll(-1, 0))
        history[0] = 0


def fused_multi_row_padding(x, out, sizes, new_sizes):
    out.zero_()
    for rows, place in zip(x.split(sizes), out.split(new_sizes), strict=True):
        place[: len(rows)] = rows[: len(place)]


fused_multi_row_unpadding = fused_multi_row_padding


@torch.no_grad()
def _gemm(a, transposes_a, b, transposes_b, out, dtype, bias, is_backward, accumulates):
    """cuBLAS is column-major, so this is b times a. Backward sums b for the bias's gradient."""
    a, b = dequantize(a), dequantize(b)
    left, right = b.flatten(0, -2).float(), a.flatten(0, -2).float()
    result = (left.T if transposes_b else left) @ (right.T if transposes_a else right)
    if not transposes_b:
        result = result.unflatten(0, b.shape[:-1])
    bias_gradient = None
    if bias is not None and bias.numel():
        if is_backward:
            bias_gradient = left.sum(0).to(bias.dtype)
        else:
            result += bias
    if out is None:
        return result.to(_TORCH_DTYPES.get(dtype, b.dtype)), bias_gradient
    return (out.add_ if accumulates else out.copy_)(result.view(out.shape)), bias_gradient


def generic_gemm(a, transposes_a, b, transposes_b, out, _quantizer, dtype, bias, *rest, **_):
    is_backward, accumulates = rest[3], rest[6]
    operands = a, transposes_a, b, transposes_b
    return *_gemm(*operands, out, dtype, bias, is_backward, accumulates), None, None


def te_general_grouped_gemm(a, transposes_a, b, transposes_b, out, dtype, sizes, biases, *rest):
    is_one_output, is_backward, accumulates = rest[1], rest[3], rest[6]
    outputs = out[0].split(sizes) if is_one_output else out
    for each_a, each_b, output, bias in zip(a, b, outputs, biases, strict=True):
        operands = each_a, transposes_a, each_b, transposes_b
        _, bias_gradient = _gemm(*operands, output, dtype, bias, is_backward, accumulates)
        if bias_gradient is not None:
            bias.copy_(bias_gradient)
    return biases


def _normalized(x, mean, inverse_std):
    rows = x.flatten(0, -2).float()
    return (rows if mean is None else rows - mean[:, None]) * inverse_std[:, None]


def _norm(x, mean, weight, bias, eps, quantizer):
    ones = torch.ones(x.shape[:-1].numel())
    inverse_std = (_normalized(x, mean, ones).square().mean(1) + eps).rsqrt()
    y = _normalized(x, mean, inverse_std) * weight + (0 if bias is None else bias)
    return quantize(y.view(x.shape).to(x.dtype), quantizer), mean, inverse_std


def layernorm_fwd(x, weight, bias, eps, _out, quantizer, _dtype, _margin, zero_centered):
    mean = x.flatten(0, -2).float().mean(1)
    return _norm(x, mean, weight.float() + zero_centered, bias, eps, quantizer)


def rmsnorm_fwd(x, weight, eps, _out, quantizer, _dtype, _margin, zero_centered):
    return _norm(x, None, weight.float() + zero_centered, None, eps, quantizer)


def layernorm_bwd(dy, x, mean, inverse_std, weight, _margin, zero_centered):
    dy, normalized = dy.flatten(0, -2).float(), _normalized(x, mean, inverse_std)
    scaled = dy * (weight.float() + zero_centered)
    dx = scaled - normalized * (scaled * normalized).mean(1, keepdim=True)
    if mean is not None:
        dx -= scaled.mean(1, keepdim=True)
    dx = (dx * inverse_std[:, None]).view(x.shape).to(x.dtype)
    return dx, (dy * normalized).sum(0).to(weight.dtype), dy.sum(0).to(weight.dtype)


def rmsnorm_bwd(dy, x, *rest):
    return layernorm_bwd(dy, x, None, *rest)[:2]


def multi_tensor_l2norm(_chunk, _noop, tensors, _per_tensor=False):
    norms = torch.tensor([float(tensor.float().norm()) for tensor in tensors[0]])
    return norms.norm().view(1), norms


def multi_tensor_scale(_chunk, _noop, tensors, scale):
    for source, target in zip(*tensors, strict=True):
        target.copy_(source * scale)


@torch.no_grad()
def multi_tensor_adam(_chunk, _noop, tensors, lr, beta1, beta2, eps, step, decouples, _, decay):
    assert decouples, "only AdamW has a stand-in"
    for each in zip(*tensors, strict=True):
        gradient, weight, *moments = (getattr(t, "_local_tensor", t) for t in each)
        # Under FSDP, Transformer Engine gives the moments the shape of the whole weight.
        mean, square = (m.view(-1)[: weight.numel()].view(weight.shape) for m in moments)
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight.sub_(update + decay * weight, alpha=lr)
