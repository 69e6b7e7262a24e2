"""Importing this, before Megatron, makes Transformer Engine and Bridge's adapters run on the CPU.

Their modules, parameters, autograd functions and checkpoints are the real ones. Only the compiled
extension, core attention and the answers of torch.cuda are stand-ins.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from common import megatron_cpu

from . import FOLDER, extension

_CPU = torch.device("cpu")


class _Unwritten(type):
    """Any other name of the extension. It may stand as a class or an enum, but not be called."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return f"{cls.__name__}.{name}"

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} has no stand-in for the CPU")


def _add_module(name, **contents):
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, None))

    def unwritten(attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return vars(module).setdefault(attribute, _Unwritten(attribute, (), {}))

    vars(module).update(contents, __getattr__=unwritten, __all__=list(contents))


def _add_package(name):
    """Without running its __init__.py, which would load what is not there."""
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations.append(str(FOLDER.joinpath(*name.split("."))))
    return sys.modules.setdefault(name, module_from_spec(spec))


def _is_asked_by_transformer_engine(*_):
    """Only it is told of a GPU, and never torch or moe_layer."""
    return sys._getframe(1).f_globals["__name__"].startswith("transformer_engine")


def _to(tensor, *arguments, **options):
    def moved(value):
        is_gpu = isinstance(value, str | torch.device) and "cuda" in str(value)
        return _CPU if is_gpu else value

    options = {name: moved(value) for name, value in options.items()}
    return torch._C.TensorBase.to(tensor, *map(moved, arguments), **options)


def _add_product(x, dy, main_grad):
    main_grad.add_(dy.float().T @ x.float())


def _load_transformer_engine():
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0")  # load and build nothing
    public = {name: value for name, value in vars(extension).items() if name[0] != "_"}
    _add_module("transformer_engine_torch", **public)
    _add_module("transformer_engine.pytorch.onnx_extensions")
    # Apex's, which Megatron's output layer takes under gradient_accumulation_fusion.
    _add_module("fused_weight_gradient_mlp_cuda", wgrad_gemm_accum_fp32=_add_product)
    (release,) = FOLDER.glob("transformer_engine-*.dist-info")
    _add_package("transformer_engine").__version__ = release.stem.partition("-")[2]
    hopper = SimpleNamespace(major=9, minor=0, multi_processor_count=1, total_memory=1 << 30)
    torch.cuda.get_device_properties = lambda *_: hopper
    torch.cuda.get_device_capability = lambda *_: (hopper.major, hopper.minor)

    import transformer_engine.common

    transformer_engine.common.load_framework_extension = lambda _: None
    with mock.patch("torch.cuda.current_device", return_value=0):
        import transformer_engine.pytorch

    answers = {
        "canonicalize_device": lambda device: device if str(device) == "meta" else _CPU,
        "get_cublas_workspace": lambda _, __, grouped: (
            [torch.empty(0)] if grouped else torch.empty(0)
        ),
        "is_non_tn_fp8_gemm_supported": lambda *_, **__: True,
        "check_fp8_support": lambda: (True, ""),
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.pytorch"):
            vars(module).update({key: answers[key] for key in answers.keys() & vars(module)})
    torch.cuda.is_available = _is_asked_by_transformer_engine
    torch.Tensor.is_cuda, torch.Tensor.to = property(_is_asked_by_transformer_engine), _to


class CausalAttention(torch.nn.Module):
    def __init__(self, config, *_, softmax_scale=None, **__):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads = (each.permute(1, 2, 0, 3).float() for each in (query, key, value))
        y = F.scaled_dot_product_attention(
            *heads, is_causal=True, scale=self.scale, enable_gqa=True
        )
        return y.permute(2, 0, 1, 3).flatten(2).to(query.dtype).contiguous()


def _load_megatron():
    megatron_cpu.enable()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    TESpecProvider.core_attention = lambda _: CausalAttention
    models = ".models", ".models.common", ".models.conversion"
    for name in ("", ".utils", ".training", ".training.utils", *models):
        _add_package(f"megatron.bridge{name}")


sys.path.append(str(FOLDER))
_load_transformer_engine()
_load_megatron()
