"""The plain loops that results are compared with. They share no code with the package."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from moe_layer import MoEConfig, MoELayer
from moe_layer.functional import moe

ACTIVATIONS = ["swiglu", "geglu", "gelu", "relu", "relu2"]
STRATEGIES = ["alltoall", "mc2", "fused", "auto"]
# Relative L2 distance from fp64, on Gaussian data.
FP32_LIMIT = 1e-5
INT8_LIMIT = 0.035
INT8_FULL_LIMIT = 0.05


def error(got, wanted):
    assert got.shape == wanted.shape, f"{got.shape} is not {wanted.shape}"
    distance = (got.detach().double() - wanted.detach().double()).norm()
    return float(distance / wanted.detach().double().norm().clamp(min=1e-300))


def assert_within(got, wanted, limit):
    """Of two dicts of tensors."""
    assert got.keys() == wanted.keys(), f"{got.keys()} are not {wanted.keys()}"
    errors = {name: error(got[name], wanted[name]) for name in wanted}
    assert all(value <= limit for value in errors.values()), f"{errors} exceed {limit}"


def assert_same_bits(got, wanted):
    assert got.keys() == wanted.keys()
    differing = [name for name in wanted if not torch.equal(got[name], wanted[name])]
    assert not differing, f"{differing} differ"


def expert(x, gate_up, down, gate_up_bias=None, down_bias=None, activation="swiglu", clamp=None):
    z = F.linear(x, gate_up, gate_up_bias)
    limit = torch.inf if clamp is None else clamp
    if activation in ("swiglu", "geglu"):
        gate, up = z.chunk(2, dim=-1)
        curve = F.silu if activation == "swiglu" else F.gelu
        hidden = curve(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    else:
        hidden = (F.gelu if activation == "gelu" else F.relu)(z.clamp(max=limit))
        hidden = hidden.square() if activation == "relu2" else hidden
    return F.linear(hidden, down, down_bias)


def loop_moe(x, expert_ids, probs, gate_up, down, gate_up_bias=None, down_bias=None, **options):
    y = torch.zeros_like(x)
    for e in range(len(down)):
        tokens, slots = (expert_ids == e).nonzero(as_tuple=True)
        biases = [None if bias is None else bias[e] for bias in (gate_up_bias, down_bias)]
        out = expert(x[tokens], gate_up[e], down[e], *biases, **options)
        y = y.index_add(0, tokens, out * probs[tokens, slots, None])
    return y


@dataclass
class Problem:
    """Inputs of `moe` for all ranks together, and a gradient for its output."""

    ids: torch.Tensor
    dy: torch.Tensor
    leaves: dict
    options: dict

    @staticmethod
    def make(
        tokens=8, hidden=16, width=24, experts=4, top_k=2, dtype=torch.float32, seed=0, bias=False,
        **options,
    ):  # fmt: skip
        drawn = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
        device = torch.get_default_device()

        def normal(*shape, scale=1.0):
            return (torch.randn(*shape, **drawn) * scale).to(device, dtype)

        z = width * (2 if options.get("activation", "swiglu").endswith("glu") else 1)
        leaves = {
            "x": normal(tokens, hidden),
            "probs": normal(tokens, top_k).softmax(1),
            "gate_up": normal(experts, z, hidden, scale=hidden**-0.5),
            "down": normal(experts, hidden, width, scale=width**-0.5),
        }
        if bias:
            leaves |= {"gate_up_bias": normal(experts, z), "down_bias": normal(experts, hidden)}
        ids = torch.rand(tokens, experts, **drawn).topk(top_k).indices.to(device)
        return Problem(ids, normal(tokens, hidden), leaves, options)

    def results(self, function, leaves, dy, frozen=(), **options):
        leaves = {n: t.detach().requires_grad_(n not in frozen) for n, t in leaves.items()}
        y = function(expert_ids=self.ids, **leaves, **self.options, **options)
        y.backward(dy)
        return {"y": y.detach()} | {n: t.grad for n, t in leaves.items() if t.grad is not None}

    def wanted(self, frozen=()):
        """The output and every gradient, in fp64."""
        leaves = {name: tensor.double() for name, tensor in self.leaves.items()}
        return self.results(loop_moe, leaves, self.dy.double(), frozen)

    def run(self, frozen=(), **options):
        return self.results(moe, self.leaves, self.dy, frozen, **options)

    def share(self, rank, token_counts):
        """One rank's problem."""
        ids, dy = (tensor.split(token_counts)[rank] for tensor in (self.ids, self.dy))
        return Problem(ids, dy, share_of(self.leaves, rank, token_counts), self.options)


def share_of(tensors, rank, token_counts):
    """One rank's tokens and experts, from a dict of inputs or results."""
    return {
        name: t.split(token_counts)[rank]
        if name in ("x", "y", "probs")
        else t.chunk(len(token_counts))[rank]
        for name, t in tensors.items()
    }


def loop_routing(config, logits, bias=None):
    """Token by token."""
    scores = logits.softmax(1) if config.score == "softmax" else logits.sigmoid()
    size = logits.shape[1] // config.num_groups
    rows = []
    for row in (scores if bias is None else scores + bias).tolist():
        best = max(1, config.top_k // config.top_groups)
        sums = [
            sum(sorted(row[g * size : (g + 1) * size])[-best:]) for g in range(config.num_groups)
        ]
        groups = sorted(range(len(sums)), key=lambda g: -sums[g])[: config.top_groups]
        allowed = [e for e in range(len(row)) if e // size in groups]
        rows.append(sorted(allowed, key=lambda e: -row[e])[: config.top_k])
    ids = torch.tensor(rows, dtype=torch.int64).view(-1, config.top_k)
    probs = scores.gather(1, ids)
    if config.renormalize:
        probs = probs / probs.sum(1, keepdim=True)
    return ids, probs * config.routing_scale


def loop_layer(config, state, x):
    """`state` holds a whole layer's tensors by name."""
    ids, probs = loop_routing(config, x @ state["router.weight"].T, state.get("router.expert_bias"))
    names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
    options = {"activation": config.activation, "clamp": config.clamp}
    y = loop_moe(x, ids, probs, *(state.get(f"experts.{name}") for name in names), **options)
    if config.shared_expert_size:
        out = expert(x, *(state.get(f"shared_expert.{name}") for name in names), **options)
        gate = state.get("shared_expert.gate")
        y = y + (out if gate is None else out * (x @ gate.T).sigmoid())
    first_copy = config.num_experts + config.zero_experts
    for index in range(config.copy_experts + config.constant_experts):
        out = x
        if (c := index - config.copy_experts) >= 0:
            a1, a2, v = (state[f"constant_experts.{n}"][c] for n in ("alpha_1", "alpha_2", "v"))
            out = a1 * x + a2 * v
        y = y + (probs * (ids == first_copy + index)).sum(1, keepdim=True) * out
    return y


def small_config(**options):
    sizes = {"hidden_size": 16, "expert_size": 24, "num_experts": 4, "top_k": 2}
    return MoEConfig(**sizes | {"precision": "float"} | options)


def transparent_layer(group=None, **options):
    """A layer whose logits are the first E values of each token."""
    layer = MoELayer(small_config(**options), group)
    torch.nn.init.eye_(layer.router.weight)
    return layer


def here(*tensors):
    """On the device under test, for tensors that are made before it is chosen."""
    return [tensor.to(torch.get_default_device()) for tensor in tensors]


def layer_results(layer, x, dy, **arguments):
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y = layer(x, **arguments)
    y.backward(dy)
    return {"y": y.detach(), "x": x.grad} | {n: p.grad for n, p in layer.named_parameters()}


def loop_layer_results(layer, x, dy):
    state = {n: t.detach().double().requires_grad_() for n, t in layer.state_dict().items()}
    x = x.detach().double().requires_grad_()
    y = loop_layer(layer.config, state, x)
    y.backward(dy.double())
    return {"y": y.detach(), "x": x.grad} | {n: state[n].grad for n, _ in layer.named_parameters()}
