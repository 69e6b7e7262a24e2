"""Telling when a kernel may stand in for another library's module."""

from torch import nn

_CURVES = {
    "torch.nn.modules.activation": {"SiLU": "silu", "GELU": "gelu", "ReLU": "relu"},
    "transformers.activations": {
        "SiLUActivation": "silu",
        "GELUActivation": "gelu",
        "GELUTanh": "tanh_gelu",
        "NewGELUActivation": "tanh_gelu",
        "QuickGELUActivation": "quick_gelu",
        "ReLUSquaredActivation": "relu2",
    },
}


def is_hooked(module: nn.Module) -> bool:
    """Whether anything would miss a call of the module."""
    return (
        "forward" in module.__dict__
        or len(module._forward_pre_hooks) + len(module._forward_hooks) > 0
        or len(module._backward_pre_hooks) + len(module._backward_hooks) > 0
    )


def curve_of(activation: object) -> str | None:
    """The kernels' name for an activation, if it has one."""
    if activation is nn.functional.silu:
        return "silu"
    if not isinstance(activation, nn.Module) or is_hooked(activation):
        return None
    if type(activation) is nn.GELU and activation.approximate == "tanh":
        return "tanh_gelu"
    return _CURVES.get(type(activation).__module__, {}).get(type(activation).__name__)
