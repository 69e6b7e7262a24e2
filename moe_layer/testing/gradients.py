"""`check_gradients`: a whole model against finite differences, and its rounding against float64.

The function that is differentiated is a random weighted sum of the model's outputs, plus the
losses that its routers inject, added up over the ranks. Each rank's copy of a parameter counts as a
variable of its own, so sharded and replicated ones are treated alike, and no gradient is averaged.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import checks
from ..comm.transport import GroupTransport
from ..replay import RoutingReplay
from ..router import Router
from ..sharding.discovery import experts_in
from ..torch_support import is_dtensor, local, map_tensors, named_tensors
from ..transforms.freezing import thaw
from .modes import HeldTopK, InFloat64

# A step is this share of a tensor's typical value. The smaller ones are tried only after a
# mismatch, in case the first has crossed a kink.
_STEPS = 1e-6, 1e-7, 1e-8
_FINITE_DIFFERENCE_TOLERANCE = 1e-5
_FLOAT64_NOISE = 100 * torch.finfo(torch.float64).eps
# Of the relative L2 error, for one layer. docs/testing.md justifies them.
_DTYPE_TOLERANCE = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 5e-3,
    torch.bfloat16: 4e-2,
}
_INT8_TOLERANCE = 6e-2
# A gradient with fewer values is taken for several sums, since one may be small by chance.
_VALUES_COMPARED = 32
_VANISHING = 1e-10  # a gradient this much smaller than the largest is zero but for rounding


def check_gradients(
    module: nn.Module,
    *inputs: Any,
    tolerance: float | None = None,
    group: "dist.ProcessGroup | None" = None,
    **keywords: Any,
) -> dict[str, float]:
    """Checks the gradients of `module(*inputs, **keywords)`, for each parameter and input that
    requires one. It works on copies, so the module stays as it is. All ranks call this together.

    A float64 copy, with its routing held, must agree with finite differences. The module in its own
    precision, on its own back end, must then agree with that copy.

    Args:
        tolerance: of the second comparison. By default it follows from the precision and the depth.
        group: the ranks that the model talks to, if its modules do not show them.

    Returns:
        The relative L2 errors of the second comparison by name, and that of the "output".

    Raises:
        AssertionError: on all ranks, with the names of the gradients that are wrong.
    """
    checks.module("module", module)
    if tolerance is not None:
        checks.number("tolerance", tolerance)
    _refuse_wrappers(module)
    ranks = _ranks_of(module) if group is None else GroupTransport(group, "check_gradients")
    arguments, held = {"inputs": inputs, "keywords": keywords}, _HeldRouting()
    own, exact = _Copy(module, arguments, ranks, held), _Copy(module, arguments, ranks, held, True)

    wanted = exact.results(draw=0)
    held.top_k.is_recording = False
    if exact.float64.communicates and ranks.size == 1 and group is None:
        raise ValueError(
            "the model talks to other ranks, and none of its modules shows which; pass their "
            "process group to check_gradients as group"
        )
    _raise_for_any(
        {name: _finite_difference_error(exact, name, wanted[name]) for name in exact.variables},
        _FINITE_DIFFERENCE_TOLERANCE,
        "differ from finite differences in float64. A wrong backward spoils every gradient before "
        "it, so look just after the last of them",
    )

    errors = _rounding_errors(own, exact, wanted)
    _raise_for_any(
        errors,
        tolerance or _default_tolerance(own, exact.float64),
        "are right in float64, but not in the module's own precision and back end. If rounding is "
        "the cause, moe_layer.testing.int8_errors shows in which layer",
    )
    return errors


class _HeldRouting:
    """The first pass's choices of experts, for all later passes of both copies."""

    def __init__(self) -> None:
        self.replay, self.top_k = RoutingReplay(), HeldTopK()

    @contextmanager
    def holding(self) -> Iterator[None]:
        # Compiled code steps aside under a mode, so there is none unless it has work to do.
        is_needed = self.top_k.is_recording or self.top_k.choices
        with self.replay, self.top_k if is_needed else nullcontext():
            yield


class _Copy:
    """A copy of the model and its arguments, whose every pass computes the same function."""

    def __init__(
        self,
        module: nn.Module,
        arguments: dict[str, Any],
        ranks: GroupTransport,
        held: _HeldRouting,
        in_float64: bool = False,
    ) -> None:
        def own_leaf(tensor: Tensor) -> Tensor:
            dtype = torch.float64 if in_float64 and tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

        self.module = _float64_copy(module) if in_float64 else copy.deepcopy(module)
        self.arguments = map_tensors(own_leaf, arguments)
        self.ranks, self._held = ranks, held
        self.float64, self._in_float64 = InFloat64(), in_float64
        given = named_tensors(self.arguments["inputs"], "inputs")
        for keyword, value in self.arguments["keywords"].items():
            given |= named_tensors(value, keyword)
        self.tensors = given | dict(self.module.named_parameters())
        self.variables = {name: t for name, t in self.tensors.items() if t.requires_grad}
        if not self.variables:
            raise ValueError("check_gradients found no parameter or input that requires a gradient")
        self.device = next(iter(self.variables.values())).device
        self._buffers = [(buffer, buffer.clone()) for buffer in self.module.buffers()]
        self._output_names: list[str] | None = None
        self._injected: list[float] = []
        for part in self.module.modules():
            if isinstance(part, Router) and in_float64:
                part.register_forward_hook(self._note_losses)
            elif type(part).__module__ == nn.Dropout.__module__:
                part.eval()  # on a GPU, its masks depend on the dtype

    def results(self, draw: int) -> dict[str, Tensor]:
        """The gradients of one weighted sum, and the "output", as flat tensors in float64."""
        for variable in self.variables.values():
            variable.grad = None
        with self._running(), torch.enable_grad():
            outputs = self._outputs()
            weights = self._weights(outputs, draw)
            torch.autograd.backward(
                outputs, [w.to(y) for w, y in zip(weights, outputs, strict=True)]
            )
        found = {
            name: local(torch.zeros_like(v) if v.grad is None else v.grad).to_dense()
            for name, v in self.variables.items()
        }
        found = {name: gradient.double().flatten() for name, gradient in found.items()}
        return found | {"output": torch.cat([y.detach().double().flatten() for y in outputs])}

    def terms(self) -> Tensor:
        """This rank's terms of the first weighted sum, with the injected losses."""
        with self._running(), torch.no_grad():
            outputs = self._outputs()
        weighted = [
            (w * y).flatten() for w, y in zip(self._weights(outputs, 0), outputs, strict=True)
        ]
        return torch.cat([*weighted, weighted[0].new_tensor(self._injected)])

    def summed(self, *numbers: Tensor | float) -> list[float]:
        """Each number, added up over the ranks."""
        own = torch.tensor([float(number) for number in numbers], dtype=torch.float64, device="cpu")
        return self.ranks.sum_(own, "gradient check").tolist()

    def random_like(self, tensor: Tensor, seed: int) -> Tensor:
        """Gaussian values in float64, scaled to a root mean square of 1. Each rank has its own."""
        generator = torch.Generator().manual_seed(seed * self.ranks.size + self.ranks.rank)
        values = torch.randn(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        return (values / values.square().mean().sqrt()).to(tensor.device)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad():
            for buffer, value in self._buffers:
                buffer.copy_(value)
        self._injected.clear()
        with ExitStack() as stack:
            stack.enter_context(_same_random_numbers(self.device))
            if self._in_float64:
                stack.enter_context(self.float64.throughout(self.device))
            stack.enter_context(self._held.holding())
            yield

    def _outputs(self) -> list[Tensor]:
        """Those that carry gradients."""
        with torch.enable_grad():
            arguments = map_tensors(Tensor.clone, self.arguments)  # the model may write to them
        found = named_tensors(self.module(*arguments["inputs"], **arguments["keywords"]), "output")
        if self._output_names is None:
            self._output_names = [name for name, y in found.items() if y.requires_grad]
        if not self._output_names:
            raise ValueError(
                "the module returned no tensor that requires a gradient; it must return one, or a "
                "tuple, list or dict with one"
            )
        return [found[name] for name in self._output_names]

    def _weights(self, outputs: list[Tensor], draw: int) -> list[Tensor]:
        """Of norm 1 for each output, so that none drowns a scalar loss or an injected one."""
        first = 1 + draw * len(outputs)
        return [self.random_like(y, first + i) / y.numel() ** 0.5 for i, y in enumerate(outputs)]

    def _note_losses(self, router: Any, *_: object) -> None:
        config, scale = router.config, float(router.counters.loss_scale)
        losses = (
            (config.balance_loss_coeff, router.balance_loss),
            (config.z_loss_coeff, router.z_loss),
        )
        if router.training:
            self._injected += [scale * weight * float(loss) for weight, loss in losses if weight]


@contextmanager
def _same_random_numbers(device: torch.device) -> Iterator[None]:
    """The generators are put back afterwards, so each pass draws what the last one drew."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        yield


def _float64_copy(module: nn.Module) -> nn.Module:
    exact = copy.deepcopy(module)
    trained = {parameter for parameter in exact.parameters() if parameter.requires_grad}
    thaw(exact)
    for parameter in exact.parameters():
        parameter.requires_grad_(parameter in trained)
    return exact.double()


def _finite_difference_error(exact: _Copy, name: str, gradient: Tensor) -> float:
    """Along a Gaussian direction, an error of the gradient changes the derivative by about its own
    L2 norm. So two passes give an estimate of the relative L2 error."""
    values = local(exact.variables[name].detach())
    before, direction = values.clone(), exact.random_like(values, 0)
    slope, gradient_square, value_square, count = exact.summed(
        gradient @ direction.flatten(), gradient @ gradient, values.square().sum(), values.numel()
    )
    if gradient_square > 0:  # a part along the gradient keeps a wrong factor from hiding by chance
        along = math.copysign(gradient_square**-0.5, slope)
        direction += along * gradient.view_as(direction)
        slope += along * gradient_square
    error = math.inf
    for share in _STEPS:
        step = share * (math.sqrt(value_square / max(count, 1)) or 1)
        sides = []
        for sign in (1, -1):
            values.copy_(before + sign * step * direction)
            sides.append(exact.terms())
        values.copy_(before)
        rise, size = exact.summed((sides[0] - sides[1]).sum(), sides[0].square().sum())
        difference = rise / (2 * step)
        noise = _FLOAT64_NOISE * math.sqrt(size) / step
        scale = max(math.sqrt(gradient_square), abs(difference))
        error = _ratio(abs(difference - slope), scale + noise / _FINITE_DIFFERENCE_TOLERANCE)
        if error <= _FINITE_DIFFERENCE_TOLERANCE:
            break
    return error


def _rounding_errors(own: _Copy, exact: _Copy, first: dict[str, Tensor]) -> dict[str, float]:
    """`first` has the float64 copy's results for the first weighted sum."""
    sizes = dict(zip(first, exact.summed(*map(len, first.values())), strict=True))
    fewest = min(sizes[name] for name in exact.variables)
    squares = {name: torch.zeros(2, dtype=torch.float64, device="cpu") for name in first}
    for draw in range(math.ceil(_VALUES_COMPARED / max(fewest, 1))):
        wanted, got = exact.results(draw) if draw else first, own.results(draw)
        for name, tensor in wanted.items():
            squares[name] += torch.stack([(got[name] - tensor).norm(), tensor.norm()]).cpu() ** 2
    norms = {name: [*map(math.sqrt, exact.summed(*pair))] for name, pair in squares.items()}
    largest = max(norms[name][1] for name in exact.variables)
    return {
        name: _ratio(distance, norm if name == "output" or norm > _VANISHING * largest else largest)
        for name, (distance, norm) in norms.items()
    }


def _ratio(distance: float, scale: float) -> float:
    return 0.0 if distance == 0 else distance / scale if scale else math.inf


def _default_tolerance(own: _Copy, seen: InFloat64) -> float:
    has_kinks, uses_int8 = own.summed(seen.has_kinks, seen.uses_int8)  # on any rank
    dtypes = {tensor.dtype for tensor in own.tensors.values()}
    if torch.is_autocast_enabled(own.device.type):
        dtypes.add(torch.get_autocast_dtype(own.device.type))
    of_floats = max(_DTYPE_TOLERANCE.get(dtype, 0) for dtype in dtypes)
    layers = max(1, sum(accessor.stacked for _, accessor in experts_in(own.module)))
    tolerance = math.hypot(of_floats, _INT8_TOLERANCE if uses_int8 else 0) * layers**0.5
    return math.sqrt(tolerance) if has_kinks else tolerance


def _raise_for_any(errors: Mapping[str, float], tolerance: float, verdict: str) -> None:
    if wrong := [f"\n  {name}: {e:.2g}" for name, e in errors.items() if not e <= tolerance]:
        raise AssertionError(
            f"{len(wrong)} of {len(errors)} gradients {verdict}. "
            f"Their relative errors, where {tolerance:.2g} is allowed:{''.join(wrong)}"
        )


def _refuse_wrappers(module: nn.Module) -> None:
    """Their backward averages gradients over ranks, which is no derivative of their forward."""
    accessors = [accessor for _, accessor in experts_in(module)]
    if any(accessor.library == "Megatron" for accessor in accessors):
        raise ValueError(
            "check_gradients cannot count the losses that Megatron's router injects; compare the "
            'model with a stock one under precision="float", and use int8_errors for the rest'
        )
    ours = [accessor.module for accessor in accessors if accessor.library == "moe_layer"]
    shards = {p for m in ours if getattr(m, "is_distributed", False) for p in m.parameters()}
    if (
        any(isinstance(part, DistributedDataParallel) for part in module.modules())
        or any(getattr(experts, "preparation", None) for experts in ours)
        or any(is_dtensor(p) and p not in shards for p in module.parameters())
    ):
        raise ValueError(
            "check_gradients cannot take a model that is prepared for DDP or FSDP, or has DTensors "
            "that shard_experts did not make; call it before you wrap or parallelise the model"
        )


def _ranks_of(module: nn.Module) -> GroupTransport:
    """The widest group that the model's layers talk to."""
    transports = [accessor.transport for _, accessor in experts_in(module)]
    transports += [part.balance_transport for part in module.modules() if isinstance(part, Router)]
    group = max(transports, key=lambda transport: transport.size).group if transports else None
    return GroupTransport(group, "check_gradients").following(*module.parameters())
