"""One core: a frozen layer against onnxruntime's QMoE, each with its router."""

import argparse
from collections.abc import Callable
from functools import partial

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

import moe_layer
from moe_layer import comm

from . import candidates
from .measure import STEP, check, conditions, interleave, median, timed
from .workload import SHAPES, Workload, make_workload

# Tokens in a call, and calls in a round. Each call has other tokens, and so other experts.
_CALLS = {1: 64, 16: 16, 1024: 1}
_BLOCK = 128

Layer = Callable[[Tensor], Tensor]


def _in_blocks(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes with a zero point of 128, and a scale for each block."""
    blocks = weights.unflatten(-1, (-1, _BLOCK))
    scales = blocks.abs().amax(-1) / 127
    return ((blocks / scales[..., None]).round() + 128).to(torch.uint8).flatten(-2), scales


def qmoe(work: Workload) -> Layer:
    """With 8-bit weights and int8 activations, in fp32."""
    interleaved = work.gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    names = "router", "gate_up", "gate_up_scales", "down", "down_scales"
    constants = work.router.T, *_in_blocks(interleaved), *_in_blocks(work.down)
    experts = helper.make_node(
        "QMoE",
        ["x", "logits", "gate_up", "gate_up_scales", "", "down", "down_scales"],
        ["y"],
        domain="com.microsoft",
        k=work.shape.top_k,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=1.0,
        activation_beta=0.0,
        expert_weight_bits=8,
        block_size=_BLOCK,
        accuracy_level=4,
    )
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", work.shape.hidden_size])
        for name in "xy"
    )
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "router"], ["logits"]), experts],
        "layer",
        [x],
        [y],
        [numpy_helper.from_array(t.numpy(), n) for n, t in zip(names, constants, strict=True)],
    )
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda tokens: torch.from_numpy(session.run(None, {"x": tokens.numpy()})[0])


def _call_on_each(layer: Layer, batches: list[Tensor]) -> None:
    for batch in batches:
        layer(batch)


def report(rounds: int) -> None:
    work = make_workload(SHAPES["fine"])
    ours = candidates.ours(work, torch.float32).module.eval()
    moe_layer.freeze(ours)
    exact = candidates.ours(work, torch.float32, precision="float").module
    layers: dict[str, Layer] = {"QMoE": qmoe(work), "moe_layer": ours}
    print(f"\nFrozen inference at the fine shape, against onnxruntime {onnxruntime.__version__}")
    print(f"{'tokens':>7}{'QMoE ms':>10}{'moe_layer ms':>14}{'speed-up':>10}")
    for tokens, calls in _CALLS.items():
        batches, runs = list(work.x.split(tokens)[:calls]), {}
        with torch.inference_mode():
            for name, layer in layers.items():
                check(name, [layer(batches[0])], [exact(batches[0])], is_peer=False)
                runs[name] = timed(partial(_call_on_each, layer, batches))
            theirs, mine = (each[:, STEP] / calls for each in interleave(runs, rounds).values())
        times = f"{1e3 * median(theirs):10.2f}{1e3 * median(mine):14.2f}"
        print(f"{tokens:7}{times}{median(theirs / mine):9.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    torch.set_num_threads(1)
    comm.init(device="cpu")
    print(conditions())
    report(args.rounds)


if __name__ == "__main__":
    main()
