"""An optimizer's state by parameter name.

Nothing says what a state tensor means, so its shape decides how it is resharded:

- A tensor of its parameter's shape is cut up as the parameter is.
- A factor of a stack of matrices, with one of the last two axes summed away, is cut by expert.
- Anything else is stored whole. All ranks must then agree on it, and if it holds more than single
  numbers, its parameter must be whole too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..sharding.labels import unlabelled
from ..sharding.local_shard import LocalShard
from ..torch_support import is_dtensor
from . import plain_values
from .errors import CheckpointError, listed
from .model import ModelState, blank_like, is_dense

# These choose an implementation, which depends on the machine and the wrappers.
_NOT_RESTORED = "params", "param_names", "foreach", "fused", "capturable"

Record = dict[str, Any]  # all but the tensors that are stored in shards


class OptimizerState:
    """Turns one optimizer's state into shards and a record of the rest, and back."""

    def __init__(self, optimizer: Optimizer, number: int, model: ModelState) -> None:
        self._optimizer, self._model, self._prefix = optimizer, model, f"optimizer/{number}"
        self._kind = type(getattr(optimizer, "optimizer", optimizer)).__name__  # under a wrapper
        self._packed = optimizer.state_dict()
        names = model.parameter_names()
        self._parameters: dict[str, Tensor] = {}
        self._ids: dict[str, int] = {}
        self._groups: list[list[str]] = []
        for group, packed in zip(optimizer.param_groups, self._packed["param_groups"], strict=True):
            self._groups.append([])
            for parameter, identifier in zip(group["params"], packed["params"], strict=True):
                if parameter not in names:
                    raise CheckpointError(
                        f"the optimizer has a parameter of shape {list(parameter.shape)} that is "
                        "not the model's; build it after the model is sharded or frozen"
                    )
                name = names[parameter]
                self._parameters[name], self._ids[name] = parameter, identifier
                self._groups[-1].append(name)
        self._split = {n for n, p in self._parameters.items() if model.is_split(n, p)}

    def to_store(self) -> tuple[Record, dict[str, LocalShard]]:
        shards: dict[str, LocalShard] = {}
        state, rest = {}, dict(self._packed["state"])
        for name, parameter in self._parameters.items():
            entry: Record = {"tensors": {}, "values": {}}
            for key, value in rest.pop(self._ids[name], {}).items():
                value = unlabelled(value)
                alike = is_dense(value) and is_dtensor(value) == is_dtensor(parameter)
                if alike and self._follows(name, value.shape):
                    entry["tensors"][key] = stored = f"{self._prefix}/{name}/{key}"
                    shards[stored] = self._model.shard(name, value)
                elif name in self._split and _has_axes(value):
                    raise _cannot_reshard(name, key)
                else:
                    entry["values"][key] = value
            if any(entry.values()):
                state[name] = entry
        groups = [
            {key: value for key, value in packed.items() if key != "param_names"}
            | {"params": names}
            for packed, names in zip(self._packed["param_groups"], self._groups, strict=True)
        ]
        record = {"class": self._kind, "groups": groups, "state": state, "shared_state": rest}
        return record | {"split": bool(self._split)}, shards

    def to_fill(
        self, record: Record, index: dict[str, Any]
    ) -> tuple[Record, dict[str, LocalShard]]:
        """The state dict to load, and the shards of it that are still to be read."""
        self._check_fit(record)
        shards: dict[str, LocalShard] = {}
        state = dict(record["shared_state"])
        # State that was stored with all experts in one place may describe any of them.
        newly_split = self._split and not record["split"]
        for name, entry in record["state"].items():
            own = state[self._ids[name]] = dict(entry["values"])
            for key, value in own.items():
                if _has_axes(value) and (name in self._split or newly_split):
                    raise _cannot_reshard(name, key)
            for key, stored in entry["tensors"].items():
                if stored not in index:
                    raise CheckpointError(f"it lacks the optimizer's {key} for {name}")
                own[key] = self._blank(name, key, index[stored])
                shards[stored] = self._model.shard(name, own[key])
        groups = [
            {key: value for key, value in saved.items() if key not in _NOT_RESTORED}
            | {key: value for key, value in packed.items() if key in _NOT_RESTORED}
            for saved, packed in zip(record["groups"], self._packed["param_groups"], strict=True)
        ]
        return {"state": state, "param_groups": groups}, shards

    def _check_fit(self, record: Record) -> None:
        if record["class"] != self._kind:
            raise CheckpointError(f"it holds the state of {record['class']}, not of {self._kind}")
        if len(record["groups"]) != len(self._groups):
            raise CheckpointError(
                f"its optimizer has {len(record['groups'])} parameter group(s), "
                f"not {len(self._groups)}"
            )
        for number, (saved, names) in enumerate(zip(record["groups"], self._groups, strict=True)):
            trainable = {name for name in names if self._parameters[name].requires_grad}
            if missing := trainable - set(saved["params"]):
                raise CheckpointError(
                    f"it has no optimizer state for {listed(missing)} in parameter group {number}"
                )
        if spare := record["state"].keys() - self._parameters:
            raise CheckpointError(f"the optimizer has no place for the state of {listed(spare)}")

    def _follows(self, name: str, shape: Sequence[int]) -> bool:
        """Whether state of this shape can be cut up along with the parameter."""
        parameter = self._parameters[name]
        if tuple(shape) == parameter.shape:
            return parameter.dim() > 0
        if is_dtensor(parameter) or parameter.dim() < 2:
            return False
        if parameter.dim() == 2 and name in self._split:
            return False  # its first axis counts experts, and one factor has summed over them
        *stack, rows, columns = parameter.shape
        return list(shape) in (
            [*stack, *end] for end in ([rows], [columns], [rows, 1], [1, columns])
        )

    def _blank(self, name: str, key: str, stored: dict[str, Any]) -> Tensor:
        parameter, shape = self._parameters[name], list(stored["shape"])
        dtype, whole = getattr(torch, stored["dtype"]), self._model.shard(name, parameter).shape
        if tuple(shape) == whole:
            return blank_like(parameter, dtype)
        if name in self._split and shape[:1] == [whole[0]]:
            shape[0] = len(parameter)
        if not self._follows(name, shape):
            raise _cannot_reshard(name, key)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def load(self, state_dict: Record) -> None:
        self._optimizer.load_state_dict(state_dict)


def fingerprints(record: Record) -> dict[str, str]:
    """Of what is stored from the first rank alone, and must therefore be the same on all."""
    return {
        f"the optimizer's {key} for {name}": plain_values.fingerprint(value)
        for name, entry in record["state"].items()
        for key, value in entry["values"].items()
    } | {"the optimizer's shared state": plain_values.fingerprint(record["shared_state"])}


def _has_axes(value: object) -> bool:
    tensors = (leaf for leaf in plain_values.leaves(value) if isinstance(leaf, Tensor))
    return any(tensor.shape not in ((), (1,)) for tensor in tensors)


def _cannot_reshard(name: str, key: str) -> CheckpointError:
    return CheckpointError(
        f"the optimizer's {key} for {name} cannot be resharded: it has neither the parameter's "
        "shape nor one row for each expert"
    )
