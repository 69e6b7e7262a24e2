"""`quantization_config={"quant_method": "moe_layer"}`: `from_pretrained` gives a model as
`freeze(release=True)` leaves it, and `save_pretrained` then keeps its experts in int8.

Each projection is packed as soon as it has been read. transformers still expects a parameter in its
place, and gets one without memory until the whole model is there to be frozen.

Importing this registers the method.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.distributed import mixin
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...kernels import Int8Rows, PackedWeights
from ...sharding.discovery import ExpertsAccessor, experts_in
from ...torch_support import is_dtensor, local, parameter_slots
from ...transforms import freezing
from ...transforms.released_weight import ReleasedWeight, has_whole_matrices, without_floats
from .experts import find_accessor

_METHOD = "moe_layer"
_VERSION = 1  # of the files
# A projection's values [E, outputs, inputs] and scales [E, outputs, 1]. transformers renames and
# converts whatever has the float weight's name in its own, so these do not.
_STORED_NAMES = {
    f"{stem}_proj": (f"int8_{stem}_values", f"int8_{stem}_scales")
    for stem in ("gate_up", "up", "down")
}
_WAITING = "_moe_layer_packs"  # a module's attribute: its packs by name, while the model loads

_their_load = PreTrainedModel._load_pretrained_model
_their_gather = mixin.gather_full_state_dict


@register_quantization_config(_METHOD)
class Int8Config(QuantizationConfigMixin):  # type: ignore[misc]
    """`rotated` describes saved int8 values. How floats are quantised is up to the options of the
    `experts_implementation`."""

    def __init__(
        self, quant_method: str = _METHOD, version: int = _VERSION, rotated: bool | None = None
    ) -> None:
        if version > _VERSION:
            raise ValueError(
                f"the int8 experts have format version {version}, and this release of moe_layer "
                f"reads up to {_VERSION}; upgrade it"
            )
        self.quant_method, self.version, self.rotated = quant_method, version, rotated


@register_quantizer(_METHOD)
class Int8Quantizer(HfQuantizer):  # type: ignore[misc]
    """transformers' hooks, in the order in which it calls them."""

    quantized_element_size = 1
    is_trainable = is_compileable = True

    def validate_environment(self, *_: object, device_map: Any = None, **__: object) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "int8 experts cannot be offloaded; give a device_map without 'disk', and with "
                "'cpu' only if it is the one device"
            )

    def update_attn_implementation(self, config: Any) -> Any:
        """This is the one hook that sees the config before the model is built."""
        if config._experts_implementation is None:
            config._experts_implementation = _METHOD
        return config

    def _process_model_before_weight_loading(self, model: nn.Module, **_: object) -> None:
        rotated = self.quantization_config.rotated
        for accessor in freezing.packable(model, release=True):
            if self.pre_quantized and accessor.options.rotate != rotated:
                raise ValueError(
                    f"the int8 experts were saved with rotate={rotated}; load them with an "
                    "experts_implementation that register_experts has given the same"
                )

    def update_weight_conversions(self, weight_conversions: list[Any], model: nn.Module) -> Any:
        ours = [WeightConverter(list(s), name, [_LayOut()]) for name, s in _STORED_NAMES.items()]
        return ours + weight_conversions if self.pre_quantized else weight_conversions

    def prepare_spread_model(self, model: nn.Module) -> None:
        """A hook of our own, for when the model has been spread over ranks and is still empty."""
        freezing.take_from_fsdp(model)
        for accessor in freezing.packable(model, release=True):
            weights = (getattr(accessor.module, name) for name in accessor.names)
            if self.pre_quantized and not all(map(has_whole_matrices, weights)):
                raise ValueError(
                    "the experts are saved in int8, which tensor parallelism cannot cut up; "
                    "share them out with ep_size, or load the float model"
                )

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: object) -> bool:
        return _owner(model, param_name) is not None

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize()

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> Any:
        """Scales stay in float32."""
        if any(isinstance(each, _LayOut) for each in getattr(converter, "operations", ())):
            return None
        return super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> Any:
        packs = {a.module: vars(a.module).pop(_WAITING, {}) for _, a in experts_in(model)}
        freezing.freeze_with(model, packs, release=True)
        if self.pre_quantized:
            del model._weight_conversions  # saving would undo them, and ours have no way back
        # transformers refuses to cast a quantised model, or to train it without PEFT. This one can.
        model.is_quantized = False
        return model

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        """With no released weights, as after `thaw`, the files are plain transformers' again."""
        with without_floats():
            state = model.state_dict()
        rotations = {w.pack.rotated for w in state.values() if isinstance(w, ReleasedWeight)}
        if len(rotations) > 1:
            raise ValueError("the experts differ in rotate; save with moe_layer.checkpoint.save")
        vars(model.config).pop("quantization_config", None)
        if rotations:
            model.config.quantization_config = Int8Config(rotated=rotations.pop())
        return dict(_stored(state)), {}

    def _dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        freezing.thaw(model)
        return model.to(dtype)


def _owner(model: nn.Module, key: str) -> ExpertsAccessor | None:
    """The experts that have a projection of this name, if `freeze` packs them."""
    path, _, name = key.rpartition(".")
    accessor = find_accessor(model.get_submodule(path)) if name in _STORED_NAMES else None
    is_packed = accessor is not None and name in accessor.names and freezing.runs_int8(accessor)
    return accessor if is_packed else None


def _stored(state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A state dict's entries, with values and scales in the place of each released weight."""
    for key, value in state.items():
        if not isinstance(value, ReleasedWeight):
            yield key, value
            continue
        path, _, name = key.rpartition(".")
        rows, like = value.rows(), value.parameter
        parts = rows.values, rows.scales[..., None]
        for stored, own in zip(_STORED_NAMES[name], parts, strict=True):
            if is_dtensor(like):
                own = type(like).from_local(own, like.device_mesh, like.placements)
            yield f"{path}.{stored}", own


class _Quantize(ConversionOps):  # type: ignore[misc]
    """Follows the model's own conversions, which have stacked the experts."""

    def convert(
        self, tensors: dict[str, Any], *, model: nn.Module, missing_keys: set[str], **_: object
    ) -> dict[str, Any]:
        for key in list(tensors):
            if (accessor := _owner(model, key)) is not None:
                found, name = tensors.pop(key), key.rpartition(".")[2]
                weight = found[0] if isinstance(found, list) else found
                _check_shape(key, weight, local(getattr(accessor.module, name)).shape)
                kernels = accessor.options.kernels(weight.device, weight.dtype)
                rotate, gated = accessor.options.rotate, _is_gated(accessor, name)
                _hold(accessor, name, kernels.pack(accessor.upright(weight), rotate, gated))
                missing_keys.discard(key)
        return tensors


class _LayOut(ConversionOps):  # type: ignore[misc]
    """Takes a projection's saved values and scales."""

    def convert(
        self,
        tensors: dict[str, list[Tensor]],
        *,
        full_layer_name: str,
        model: nn.Module,
        missing_keys: set[str],
        **_: object,
    ) -> dict[str, Any]:
        key, name = full_layer_name, full_layer_name.rpartition(".")[2]
        if (accessor := _owner(model, key)) is None:
            raise ValueError(f"{key} is saved in int8, and needs an int8 experts_implementation")
        parameter = getattr(accessor.module, name)
        if missing := set(_STORED_NAMES[name]) - tensors.keys():
            raise ValueError(f"the files lack {missing.pop()} for {key}")
        (values,), (scales,) = (tensors[stored] for stored in _STORED_NAMES[name])
        shape = accessor.upright(parameter).shape
        _check_shape(key, values, shape)
        _check_shape(f"the scales of {key}", scales, (*shape[:2], 1))
        rows = Int8Rows(values.contiguous(), scales[..., 0].contiguous(), accessor.options.rotate)
        kernels = accessor.options.kernels(values.device, parameter.dtype)
        _hold(accessor, name, kernels.lay_out(rows, parameter.dtype, _is_gated(accessor, name)))
        missing_keys.discard(key)
        return {}


def _is_gated(accessor: ExpertsAccessor, name: str) -> bool:
    return accessor.activation.gated and name == accessor.names[0]


def _check_shape(what: str, tensor: Tensor, wanted: tuple[int, ...]) -> None:
    if tensor.shape != wanted:
        raise ValueError(f"the files give {what} the shape {[*tensor.shape]}, not {[*wanted]}")


def _hold(accessor: ExpertsAccessor, name: str, pack: PackedWeights) -> None:
    """Keeps the pack for later, and gives the module a parameter of one element, repeated."""
    old = getattr(accessor.module, name)
    empty = pack.scales.new_zeros((), dtype=pack.dtype).expand(local(old).shape)
    if is_dtensor(old):
        empty = type(old).from_local(
            empty, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
        )
    parameter = parameter_slots(accessor.module)[name] = nn.Parameter(empty, old.requires_grad)
    vars(parameter)["_is_hf_initialized"] = True
    vars(accessor.module).setdefault(_WAITING, {})[name] = pack


@wraps(_their_load)
def _load_pretrained_model(
    model: nn.Module,
    state_dict: dict[str, Any] | None,
    checkpoint_files: list[str] | None,
    load_config: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    """transformers maps the files, and every float that was read would stay in the process's
    resident memory for as long as any weight does. So for this quantizer they are read instead."""
    with ExitStack() as stack:
        # `load_adapter` comes here too, with a model that is complete and has its quantizer.
        quantizer = load_config.hf_quantizer
        if isinstance(quantizer, Int8Quantizer) and not hasattr(model, "hf_quantizer"):
            quantizer.prepare_spread_model(model)
            paths = checkpoint_files or []
            if state_dict is None and paths and paths[0].endswith(".safetensors"):
                files = [stack.enter_context(safe_open(p, "pt", backend="pread")) for p in paths]
                state_dict = {key: f.get_slice(key) for f in files for key in f.keys()}  # noqa: SIM118
        return _their_load(model, state_dict, checkpoint_files, load_config, *arguments, **options)


@wraps(_their_gather)
def _gather_full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Under FSDP transformers drops a quantizer's state dict, and would gather the floats."""
    if not isinstance(getattr(model, "hf_quantizer", None), Int8Quantizer):
        return _their_gather(model)
    with without_floats():
        state = model.state_dict()
    gathered = {}
    for key, value in _stored(state):
        if is_dtensor(value):
            value = value.to(value.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        if dist.get_rank() == 0:
            gathered[key] = value.cpu() if isinstance(value, Tensor) else value
    return gathered


PreTrainedModel._load_pretrained_model = staticmethod(_load_pretrained_model)
mixin.gather_full_state_dict = _gather_full_state_dict
