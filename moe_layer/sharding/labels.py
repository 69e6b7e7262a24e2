"""Labels on a state dict's tensors, which say which experts they hold.

A plain [L, ...] parameter looks like a replicated one, so a tool would store one rank's and load it
on all. With a label, torch.distributed.checkpoint stores and reshards it as it does a DTensor, and
`load_state_dict` can refuse another rank's. The label is on the tensor and not in the dict's
`_metadata`, so that it follows the values when a program renames, filters or replaces entries.
"""

import copy
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Size, Tensor

from ..comm.transport import GroupTransport
from ..torch_support import (
    is_planning_a_load,
    is_staging_a_save,
    state_dict_options,
    without_subclass_overrides,
)
from .local_shard import local_shard

# The index of the tensor's first row in the whole, and the whole's number of rows. It is a bare
# tuple since files hold it, under the attribute `moe_layer_rows`.
Label = tuple[int, int]

# The functions whose result stands for the same experts as their first argument.
_KEEP_LABEL = {
    *(Tensor.detach, torch.detach, Tensor.clone, torch.clone, Tensor.contiguous),
    *(Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.pin_memory, Tensor.type, Tensor.type_as),
    *(Tensor.double, Tensor.float, Tensor.half, Tensor.bfloat16),
    *(Tensor.data.__get__, torch.empty_like, torch.zeros_like),  # type: ignore[attr-defined]
}


class LabelledShard(Tensor):
    """An [L, ...] tensor that knows its place among all E experts.

    Copies and casts keep the label, and all other operations give plain tensors. It is pickled as a
    plain tensor with one attribute, which loads with `weights_only=True` and without this package.
    """

    moe_layer_rows: Label

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with without_subclass_overrides():
            result = func(*args, **(kwargs or {}))
        first = args[0] if args else None
        if type(result) is not Tensor:
            return result
        if isinstance(first, cls):
            if func in _KEEP_LABEL or (func is Tensor.new_empty and is_staging_a_save()):
                return _with_label(result, first.moe_layer_rows)
        elif func is Tensor.copy_ and is_staging_a_save():
            # This stager stores the destination that it made, and ignores what we return.
            result.__class__ = cls
            vars(result).update(vars(args[1]))
        return result

    def size(self, dim: Any = None) -> Any:
        """The load planner asks for the size of the whole in this way, and not through a hook."""
        if dim is None:
            return self._whole_shape() if is_planning_a_load() else self.shape
        return super().size(dim)

    def _whole_shape(self) -> Size:
        return Size([self.moe_layer_rows[1], *self.shape[1:]])

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return _with_label(copy.deepcopy(unlabelled(self), memo), self.moe_layer_rows)

    def __copy__(self) -> Tensor:
        return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = unlabelled(self)
        vars(plain)["moe_layer_rows"] = self.moe_layer_rows
        return plain.__reduce_ex__(protocol)

    # The three hooks of torch.distributed.checkpoint

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        offsets = Size([self.moe_layer_rows[0]] + [0] * (self.dim() - 1))
        return [ChunkStorageMetadata(offsets, self.shape)]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        (chunk,) = self.__create_chunk_list__()
        properties = TensorProperties.create_from_tensor(self)
        data = TensorWriteData(chunk, properties, self._whole_shape())
        index = MetadataIndex(name, chunk.offsets)
        return [WriteItem(index, WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return unlabelled(self)


def _with_label(tensor: Tensor, label: Label) -> Tensor:
    shard = tensor.as_subclass(LabelledShard)
    shard.moe_layer_rows = label
    return shard


# `async_save` can hand its state dict to another process, which must get the hooks too.
ForkingPickler.register(
    LabelledShard, lambda shard: (_with_label, (unlabelled(shard), shard.moe_layer_rows))
)


def is_plain_shard(value: object) -> bool:
    """Whether a value of a sharded module has an expert axis, and does not say so itself."""
    return type(value) in (Tensor, LabelledShard) and value.dim() > 0  # type: ignore[attr-defined]


def labelled(tensor: Tensor, transport: GroupTransport) -> Tensor:
    """An alias of a tensor whose first axis is sharded over the ranks of `transport`."""
    shard = local_shard(unlabelled(tensor), transport)
    return _with_label(shard.local, (shard.offsets[0], shard.shape[0]))


def unlabelled(value: Any) -> Any:
    """A plain alias of a labelled tensor, or else the value itself."""
    if not (isinstance(value, Tensor) and hasattr(value, "moe_layer_rows")):
        return value
    with without_subclass_overrides():
        return value.detach()


def refuse_foreign(name: str, value: Tensor, transport: GroupTransport) -> None:
    """Raises if a tensor that is about to be loaded is labelled as another rank's."""
    own = len(value) * transport.rank, len(value) * transport.size
    first, total = getattr(value, "moe_layer_rows", own)
    if (first, total) != own:
        raise ValueError(
            f"{transport.name}: {name} holds the shard of rank {first // len(value)} of "
            f"{total // len(value)}, and this is rank {transport.rank} of {transport.size}, which "
            "has other experts. One rank's state dict lacks the others' experts: let each rank "
            "save and load its own, or use moe_layer.checkpoint or torch.distributed.checkpoint"
        )


def refuse_full_state_dict(transport: GroupTransport, is_frozen: bool = False) -> None:
    """torch gathers and scatters only DTensors, and takes any other tensor for the whole."""
    options = state_dict_options()
    if options and options.full_state_dict and not (is_frozen and options.ignore_frozen_params):
        raise ValueError(
            f"{transport.name}: each rank holds different experts as plain tensors, and "
            "full_state_dict would take one rank's for all of them; build the model without a "
            "group and call moe_layer.training.shard_experts, or use moe_layer.checkpoint's "
            "export_state_dict and import_state_dict"
        )
