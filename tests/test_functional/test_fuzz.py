"""The public operators on random shapes, strides, dtypes and ids.

A case is made from its number alone. Good input must give the reference back end's results, and
spoilt input those or a clear error. `--fuzz-seconds` draws new cases for that long.
"""

import itertools
import random
import sys
import time

import pytest
import torch
from support.oracle import ACTIVATIONS, STRATEGIES

from moe_layer import functional as ops
from moe_layer.kernels.backends import ISA_VARIABLE
from moe_layer.kernels.cpu.kernels import instruction_sets

pytestmark = pytest.mark.fuzz
FLOATS = torch.float32, torch.bfloat16, torch.float16
EDGES = 1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129, 257


class Case(random.Random):
    def __init__(self, number):
        super().__init__(number)
        torch.manual_seed(number)
        self.has_kink = False
        self.dtype = self.choice(FLOATS)
        self.precision = self.choice(["float", "int8", "int8_full"])

    def size(self, most=300):
        return min(most, self.choice(EDGES) if self.random() < 0.6 else self.randint(1, most))

    def tokens(self):
        return self.choices([0, self.size(), self.randint(1000, 1100)], [2, 30, 1])[0]

    def flag(self):
        return self.random() < 0.5

    def floats(self, *shape, scale=1.0, dtype=None):
        return self.strided((torch.randn(shape) * scale).to(dtype or self.dtype))

    def ids(self, experts, *shape):
        """Even, with unused slots and repeats, or all for one expert."""
        lowest = self.choice([0, -1, experts - 1])
        dtype = self.choice([torch.int32, torch.int64])
        return self.strided(torch.randint(lowest, experts, shape, dtype=dtype))

    def strided(self, tensor):
        """A view with its axes in any order, with gaps, or with one axis broadcast."""
        kind = self.choice(["dense", "dense", "scattered", "scattered", "broadcast"])
        if kind == "broadcast" and tensor.numel():
            return tensor.narrow(self.randrange(tensor.dim()), 0, 1).expand(tensor.shape)
        if kind == "dense":
            return tensor
        strides, length = [0] * tensor.dim(), self.choice([1, 1, 2])
        for axis in self.sample(range(tensor.dim()), tensor.dim()):
            strides[axis] = length
            length = length * max(1, tensor.shape[axis]) + self.choice([0, 0, 1, 5])
        start = self.choice([0, 1, 3])
        storage = tensor.new_full([start + length], torch.nan if tensor.is_floating_point() else 99)
        return storage.as_strided(tensor.shape, strides, start).copy_(tensor)

    def matmul_options(self):
        return {"precision": self.precision, "rotate": self.flag()}

    def spoilt(self, tensor):
        wrong = [lambda: tensor[..., 1:], lambda: tensor[1:], lambda: tensor[None], tensor.tolist]
        wrong += [lambda: tensor.to(self.choice([*FLOATS, torch.int8, torch.int64, torch.bool]))]
        extremes = [torch.nan, torch.inf, -6e4] if tensor.is_floating_point() else [-2, 2**31 - 1]
        wrong += [lambda: tensor.masked_fill(torch.rand(tensor.shape) < 0.1, self.choice(extremes))]
        return self.choice(wrong)()


# Each of these returns a function, and its tensors by name.
def moe(case):
    tokens, hidden, width = case.tokens(), case.size(), case.size()
    experts, top_k, activation = case.randint(1, 6), case.randint(1, 4), case.choice(ACTIVATIONS)
    z = width * (2 if activation.endswith("glu") else 1)
    tensors = {
        "x": case.floats(tokens, hidden),
        "expert_ids": case.ids(experts, tokens, top_k),
        "probs": case.floats(tokens, top_k, dtype=case.choice(FLOATS)),
        "gate_up": case.floats(experts, z, hidden, scale=hidden**-0.5),
        "down": case.floats(experts, hidden, width, scale=width**-0.5),
    }
    for name, size in (("gate_up_bias", z), ("down_bias", hidden)):
        if case.flag():
            tensors[name] = case.floats(experts, size)
    options = case.matmul_options() | {
        "activation": activation,
        "clamp": case.choice([None, None, None, 1.5]),
        "strategy": case.choice(STRATEGIES),
        "recompute": case.flag(),
        "workspace_bytes": case.choice([1 << 20, 1 << 30]),
        "batch_invariant": case.precision != "float" and case.random() < 0.2,
    }
    # A rounding that moves a value across a kink changes its gradient altogether.
    case.has_kink = activation == "relu" or options["clamp"] is not None
    return lambda **given: ops.moe(**given, **options), tensors


def grouped_matmul(case):
    counts = [case.tokens() for _ in range(case.randint(1, 5))]
    depth, options = case.size(1100), case.matmul_options()
    return lambda **given: ops.grouped_matmul(**given, **options), {
        "rows": case.floats(sum(counts) + case.choice([0, 3]), depth),
        "weights": case.floats(len(counts), case.size(), depth, scale=depth**-0.5),
        "tokens_per_expert": torch.tensor(counts).repeat_interleave(2)[::2],
    }


def merged_matmul(case):
    batch, depth, options = (case.randint(0, 3), case.size(40)), case.size(), case.matmul_options()
    x, experts = case.floats(*batch, depth), case.randint(1, 5)
    if case.flag():
        weights = case.floats(experts, depth, case.size(), scale=depth**-0.5)
        tensors = {"x": x, "weights": weights, "expert_ids": case.ids(experts, *batch)}
        return lambda **given: ops.merged_matmul(**given, **options), tensors

    def side_by_side(x, backend, **weights):
        return torch.cat(ops.merged_matmul(x, [*weights.values()], backend=backend, **options), -1)

    weights = {f"w{i}": case.floats(depth, case.size(), scale=depth**-0.5) for i in range(experts)}
    return side_by_side, {"x": x, **weights}


def routed(case):
    tokens, top_k, experts = case.tokens(), case.randint(1, 5), case.randint(1, 9)
    return experts, {
        "x": case.floats(tokens, case.size()),
        "ids": case.ids(experts, tokens, top_k),
        "probs": case.floats(tokens, top_k, dtype=case.choice(FLOATS)),
    }


def permutation(case):
    row_range = case.choice([None, tuple(sorted((case.size(), case.size())))])

    def there_and_back(x, ids, probs, backend):
        rows, indices = ops.token_permute(x, ids, row_range=row_range, backend=backend)
        return ops.token_unpermute(rows, indices, probs, row_range=row_range, backend=backend)

    return there_and_back, routed(case)[1]


def unpermutation(case):
    _, tensors = routed(case)
    routes = tensors["probs"].numel()
    return ops.token_unpermute, {
        "rows": case.floats(routes, case.size()),
        "sorted_indices": (torch.randperm(2 * routes + 1)[:routes] - routes - 1).clamp(min=-1),
        "probs": tensors["probs"],
    }


def exchange(case):
    (experts, tensors), rotate = routed(case), case.flag()
    wire = "float" if case.precision == "float" else "int8"

    def there_and_back(x, ids, probs, backend):
        options = {"num_experts": experts, "wire": wire, "rotate": rotate, "backend": backend}
        arrived = ops.dispatch_v2(x, ids, probs, **options).wait()
        return ops.combine_v2(arrived.rows, arrived.plan, probs, wire=wire).wait()

    return there_and_back, tensors


def results(function, tensors, backend, dy_of):
    floats = [n for n, t in tensors.items() if torch.is_tensor(t) and t.is_floating_point()]
    leaves = {name: tensors[name].detach().requires_grad_() for name in floats}
    y = function(**tensors | leaves, backend=backend)
    gradients = torch.autograd.grad(y, [*leaves.values()], dy_of(y))
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def distance(got, wanted):
    """Relative, except where cancellation leaves next to nothing of values that were near 1."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    floor = max(1, wanted.numel()) ** 0.5
    return float((got.double() - wanted.double()).norm() / wanted.double().norm().clamp(min=floor))


def check_case(make, number, monkeypatch, set_threads):
    case = Case(number)
    monkeypatch.setenv(ISA_VARIABLE, case.choice(instruction_sets()))
    set_threads(case.randint(1, 3))
    function, tensors = make(case)

    def dy_of(y):
        return Case(number).floats(*y.shape, dtype=y.dtype)

    got, wanted = (results(function, tensors, name, dy_of) for name in ("cpu", "reference"))
    is_exact = case.precision == "float" and all(t.itemsize > 2 for t in tensors.values())
    for name in ["y"] if case.has_kink else wanted:
        assert distance(got[name], wanted[name]) < (1e-4 if is_exact else 0.1), name

    name = case.choice(list(tensors))
    tensors[name] = case.spoilt(tensors[name])
    outcomes = []
    for backend in ("cpu", "reference"):
        try:
            outcomes.append(results(function, tensors, backend, dy_of)["y"].shape)
        except (TypeError, ValueError) as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]
    assert not isinstance(outcomes[0], str) or " must " in outcomes[0]


OPERATORS = moe, grouped_matmul, merged_matmul, permutation, unpermutation, exchange


@pytest.mark.parametrize("make", OPERATORS)
def test_random_input_gives_the_right_result_or_a_clear_error(
    make, request, monkeypatch, set_threads
):
    numbers = range(60)
    if seconds := request.config.getoption("fuzz_seconds"):
        end = time.monotonic() + seconds / len(OPERATORS)
        fresh = itertools.count(random.SystemRandom().randrange(1 << 40))
        numbers = itertools.takewhile(lambda _: time.monotonic() < end, fresh)
    for count, number in enumerate(numbers, 1):
        # Before the case, since a sanitizer's report ends the process.
        progress = f"\r{make.__name__}: {count} cases, now number {number} "
        print(progress, end="", file=sys.__stderr__ if seconds else sys.stdout, flush=True)
        check_case(make, number, monkeypatch, set_threads)
