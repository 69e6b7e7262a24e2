"""`merged_matmul` and `merge_swiglu`."""

import copy
import importlib
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.memory import Allocations
from support.native import CpuKernels
from support.oracle import FP32_LIMIT, INT8_LIMIT, assert_within, error, layer_results
from torch import nn

from moe_layer import merge_swiglu
from moe_layer.functional import merged_matmul
from moe_layer.kernels import select
from moe_layer.kernels.ascend import runtime

pytestmark = [pytest.mark.sanitize, pytest.mark.emulated_npu]
precisions = pytest.mark.parametrize(
    ("precision", "limit"), [("float", FP32_LIMIT), ("int8", INT8_LIMIT)]
)


def outputs_and_gradients(function, leaves, dtype):
    leaves = [leaf.detach().to(dtype).requires_grad_() for leaf in leaves]
    outputs = function(*leaves)
    torch.manual_seed(1)
    gradients = torch.autograd.grad(
        outputs, leaves, [torch.randn(y.shape).to(dtype) for y in outputs]
    )
    return dict(enumerate([*outputs, *gradients]))


@precisions
@pytest.mark.parametrize("batch", [(3, 17), (), (0,)])
def test_each_token_meets_its_own_expert(backend, precision, limit, batch):
    ids, leaves = torch.randint(-1, 4, batch), [torch.randn(*batch, 70), torch.randn(5, 70, 45)]

    def ours(x, weights):
        return [merged_matmul(x, weights, ids, precision=precision, backend=backend)]

    def loop(x, weights):
        return [(x[..., None, :] @ weights[ids])[..., 0, :] * (ids >= 0)[..., None]]

    wanted = outputs_and_gradients(loop, leaves, torch.float64)
    assert_within(outputs_and_gradients(ours, leaves, torch.float32), wanted, limit)


@precisions
def test_a_list_of_weights_shares_x(backend, precision, limit):
    leaves = [
        torch.randn(2, 9, 70),
        torch.randn(70, 33),
        torch.randn(8, 70).T,
        torch.randn(70, 130),
    ]

    def ours(x, *weights):
        return merged_matmul(x, weights, precision=precision, backend=backend)

    wanted = outputs_and_gradients(lambda x, *ws: [x @ w for w in ws], leaves, torch.float64)
    assert_within(outputs_and_gradients(ours, leaves, torch.float32), wanted, limit)


@precisions
@pytest.mark.parametrize("batch", [(3, 7), (), (0,)])
def test_each_token_meets_its_top_k(backend, precision, limit, batch):
    ids = torch.randint(-1, 4, (*batch, 3))
    leaves = [torch.randn(*batch, 70), torch.randn(5, 70, 45)]

    def ours(x, weights):
        return [merged_matmul(x, weights, ids, precision=precision, backend=backend)]

    def loop(x, weights):
        return [(x[..., None, None, :] @ weights[ids])[..., 0, :] * (ids >= 0)[..., None]]

    wanted = outputs_and_gradients(loop, leaves, torch.float64)
    assert_within(outputs_and_gradients(ours, leaves, torch.float32), wanted, limit)


@contextmanager
def gemms_of(backend):
    """The weights that each GEMM is given. On Ascend, that is each call of the vendor's."""
    given = []
    if backend == "ascend":
        owner, names, place = runtime.torch_npu(), ["npu_grouped_matmul"], 1
    else:
        owner, place = type(select(backend, torch.get_default_device(), torch.float32)), 2
        names = ["matmul", "gated_linear" if backend == "cpu" else "gate_up"]

    def noting(real):
        def call(*arguments, **keywords):
            weights = arguments[place]
            given.append([weights] if isinstance(weights, torch.Tensor) else weights)
            return real(*arguments, **keywords)

        return call

    with mock.patch.multiple(owner, **{name: noting(getattr(owner, name)) for name in names}):
        yield given


def storages(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@pytest.mark.parametrize("precision", ["float", "int8"])
@pytest.mark.parametrize(
    ("widths", "of_linears", "in_place"),
    [((40, 40), False, True), ((96, 32, 32), True, True), ((96, 32), False, False)],
)
def test_a_list_is_one_gemm(backend, precision, widths, of_linears, in_place):
    weights = [torch.randn(n, 128).T if of_linears else torch.randn(128, n) for n in widths]
    x, *weights = leaves = [leaf.bfloat16() for leaf in (torch.randn(2, 9, 128), *weights)]

    def ours(x, *weights):
        return merged_matmul(x, weights, precision=precision, backend=backend)

    with gemms_of(backend) as gemms:
        results = ours(x, *weights)
    assert len(gemms) == 1
    assert all(y.is_contiguous() for y in results)
    if precision == "float":
        assert (storages(gemms[0]) == storages(weights)) == (in_place or backend == "ascend")
    wanted = outputs_and_gradients(lambda x, *ws: [x @ w for w in ws], leaves, torch.float64)
    limit = 2**-7 if precision == "float" else INT8_LIMIT
    assert_within(outputs_and_gradients(ours, leaves, torch.bfloat16), wanted, limit)


def test_one_result_may_be_overwritten_while_another_is_saved(backend):
    x, weights = torch.randn(5, 8, requires_grad=True), [torch.randn(8, 4), torch.randn(8, 4)]
    first, second = merged_matmul(x, weights, backend=backend)
    squares = second.square()
    (first.mul_(2) + squares).sum().backward()
    wanted = 2 * weights[0].sum(1) + 2 * x @ weights[1] @ weights[1].T
    assert error(x.grad, wanted) < FP32_LIMIT


def test_gradcheck_with_an_unused_result():
    x, a, b = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((3, 4), (4, 2), (4, 5))
    )
    assert torch.autograd.gradcheck(lambda x, a, b: merged_matmul(x, [a, b])[1], (x, a, b))


@pytest.mark.parametrize(
    ("weights", "ids", "message"),
    [
        (torch.ones(2, 5, 3), [0, 1], r"weights must have shape \[experts, inputs=4, outputs\]"),
        ([torch.ones(4, 3), torch.ones(5, 3)], None, r"weights\[1\] must have shape \[inputs=4,"),
        (torch.ones(2, 4, 3), [0, 2], r"expert_ids must be in \[0, 2\)"),
        (torch.ones(2, 4, 3), [0, 1, 1], "expert_ids must have shape"),
        (torch.ones(2, 4, 3), None, "without expert_ids, weights must be a list"),
        ([], None, "one or more"),
        ([torch.ones(4, 3)], [0, 0], "weights must be a dense tensor, got list"),
        ([torch.ones(4, 3).double()], None, r"x must have the dtype of weights\[0\]"),
    ],
)
def test_bad_operands_are_named(weights, ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        merged_matmul(torch.ones(2, 4), weights, None if ids is None else torch.tensor(ids))


class Mlp(nn.Module):
    def __init__(self, biases=(False, False), activation=nn.SiLU, hidden=40, width=70):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(hidden, width, bias) for bias in biases)
        self.down_proj, self.act_fn = nn.Linear(width, hidden), activation()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Numbered(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(40, 70), nn.Linear(40, 70), nn.Linear(70, 40)

    def forward(self, x):
        return self.w2(self.w1(x) * F.silu(self.w3(x)))


@pytest.fixture
def merged_calls(monkeypatch):
    calls, real = [], CpuKernels.gated_linear
    monkeypatch.setattr(CpuKernels, "gated_linear", lambda *a: (calls.append(1), real(*a))[1])
    return calls


def merged_twin(module):
    twin = copy.deepcopy(module)
    assert merge_swiglu(twin).merged == [""]
    return twin


@pytest.mark.parametrize(
    "make",
    [
        Mlp,
        lambda: Mlp((True, False)),
        lambda: Mlp((False, True), nn.GELU),
        lambda: Mlp((True, True), lambda: nn.GELU("tanh")),
        Numbered,
    ],
)
@pytest.mark.parametrize("batch", [(3, 11), (2,), (512,)])
def test_a_merged_mlp_agrees_and_follows_its_optimizer(isa, merged_calls, make, batch):
    plain = make()
    merged = merged_twin(plain)
    assert list(merged.state_dict()) == list(plain.state_dict())
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.05, fused=True) for m in (merged, plain)]
    for _ in range(3):
        x, dy = torch.randn(2, *batch, 40)
        assert_within(layer_results(merged, x, dy), layer_results(plain, x, dy), FP32_LIMIT)
        for optimizer in optimizers:
            optimizer.step()
    assert len(merged_calls) == (0 if batch == (512,) else 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", [((False, False), nn.SiLU), ((True, False), nn.GELU)], ids=str)
def test_every_back_end_merges_an_mlp(backend, monkeypatch, dtype, form):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    plain, (x, dy) = Mlp(*form).to(dtype), torch.randn(2, 3, 14, 40, dtype=dtype)
    merged = copy.deepcopy(plain)
    merge_swiglu(merged, backend=backend)
    with gemms_of(backend) as gemms:
        merged(x)
    assert len(gemms) == 1
    wanted = layer_results(plain.double(), x.double(), dy.double())
    limit = FP32_LIMIT if dtype == torch.float32 else 0.02
    assert_within(layer_results(merged, x, dy), wanted, limit)
    if dtype == torch.float32:
        with torch.autocast(x.device.type, torch.bfloat16):
            assert_within(layer_results(merged, x, dy.bfloat16()), wanted, 0.02)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_few_tokens_do_not_repay_a_copy_of_the_weights(backend):
    mlp, x = Mlp(), torch.randn(39, 40)
    merge_swiglu(mlp, backend=backend)
    with gemms_of(backend) as gemms:
        wanted = mlp(x)
        assert not gemms
        both = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).detach()
        mlp.gate_proj.weight.data, mlp.up_proj.weight.data = both.chunk(2)
        assert error(mlp(x), wanted) < FP32_LIMIT
    assert [storages(weights) for weights in gemms] == [storages([both])]


def test_a_merged_mlp_behaves_like_any_module():
    plain, (x, dy) = Mlp((True, False)), torch.randn(2, 9, 40)
    merged = copy.deepcopy(merged_twin(Mlp((True, False))))
    merged.load_state_dict(plain.state_dict(), assign=False)
    assert merge_swiglu(merged).merged == [""]
    with torch.inference_mode():
        assert error(merged(x=x), plain(x)) < FP32_LIMIT
    assert merged(x[:0]).shape == (0, 40)
    with torch.autocast("cpu", torch.bfloat16):
        assert_within(layer_results(merged, x, dy), layer_results(plain, x, dy), 0.02)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        merged(x[:, :39])
    compiled = torch.compile(merged, backend="aot_eager", fullgraph=True)
    assert error(compiled(x), plain(x)) < FP32_LIMIT
    assert error(merged.double()(x.double()), plain(x)) < FP32_LIMIT


def test_dense_layers_and_shared_experts_of_a_real_model_are_merged(merged_calls):
    # The shared tests of this file do without transformers.
    from support.tiny_models import model_results, tiny_model, tokens

    model = tiny_model("DeepseekV3")
    wanted, report = model_results(model, tokens()), merge_swiglu(model)
    names = ["0.mlp", "1.mlp.shared_experts", "2.mlp.shared_experts"]
    assert (report.merged, report.skipped) == ([f"model.layers.{name}" for name in names], {})
    assert_within(model_results(model, tokens()), wanted, FP32_LIMIT)
    assert len(merged_calls) == 3


def with_peft(mlp):
    peft = importlib.import_module("peft")  # which the shared tests of this file do without
    peft.get_peft_model(mlp, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))


def quantised(mlp):
    mlp.gate_proj.qconfig = torch.ao.quantization.default_dynamic_qconfig
    mlp.gate_proj = torch.ao.nn.quantized.dynamic.Linear.from_float(mlp.gate_proj)


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("merged_first", [False, True])
@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (with_peft, "up_proj is a peft.tuners.lora"),
        (quantised, "gate_proj is a torch.ao.nn.quantized"),
        (lambda m: m.up_proj.register_forward_hook(lambda *a: a[2] * 2), "up_proj has hooks"),
        (lambda m: m.act_fn.register_forward_hook(lambda *a: a[2] * 2), "act_fn is hooked"),
        (lambda m: nn.utils.parametrizations.weight_norm(m.up_proj), "ParametrizedLinear"),
        (lambda m: setattr(m, "act_fn", nn.Tanh()), "not an activation that the kernels know"),
    ],
)
def test_wrapped_modules_are_left_alone_and_named(merged_calls, wrap, reason, merged_first):
    model, x = nn.ModuleDict({"mlp": Mlp()}), torch.randn(5, 40)
    if merged_first:
        merge_swiglu(model)
    wrap(model.mlp)
    report = merge_swiglu(model)
    assert not report.merged
    assert reason in report.skipped["mlp"]
    assert torch.equal(model.mlp(x), Mlp.forward(model.mlp, x))
    assert not merged_calls


@pytest.mark.parametrize(
    "hidden",
    [
        lambda m, x: m.act_fn(m.gate_proj(x)) * m.up_proj(x).clamp(-1, 1),
        lambda m, x: m.act_fn(m.gate_proj(x)) + m.up_proj(x),
        lambda m, x: m.act_fn(m.gate_proj(x) * m.up_proj(x)),
        lambda m, x: (
            m.act_fn(m.gate_proj(x)) * m.up_proj(x) * 2
            if m.training
            else m.act_fn(m.gate_proj(x)) * m.up_proj(x)
        ),
        lambda m, x: m.act_fn(m.gate_proj(x)) * m.up_proj(x if x.dim() > 1 else -x),
    ],
)
def test_an_mlp_that_only_has_the_names_is_left_alone(hidden):
    mlp = type("Other", (Mlp,), {"forward": lambda m, x: m.down_proj(hidden(m, x))})().eval()
    assert merge_swiglu(mlp).skipped[""].startswith("its forward")
    assert not mlp.training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [4, 64, 512])
def test_a_merged_mlp_needs_no_more_memory(dtype, count):
    plain, (x, dy) = Mlp(hidden=64, width=192).to(dtype), torch.randn(2, count, 64, dtype=dtype)

    def peaks(mlp):
        with Allocations() as step:
            layer_results(mlp, x, dy)
        with Allocations() as forward, torch.no_grad():
            mlp(x)
        return torch.tensor([forward.peak, step.peak])

    # The allowance is for the two offsets that a kernel is given.
    assert (peaks(merged_twin(plain)) <= peaks(plain) + 16).all()
