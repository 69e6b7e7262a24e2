"""The kernels around the products: top-k, the routing weights, the sort, the sums and the wire."""

import pytest
import torch
from support.oracle import error
from support.ranks import padded_rows

from moe_layer import MoEConfig, MoELayer
from moe_layer.kernels import Routes, routing, select, wire
from moe_layer.kernels.reference import ReferenceKernels

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("backend", ["triton"], indirect=True)]


@pytest.fixture(params=["own tiles", "a GPU's tiles"])
def kernels(backend, request):
    from moe_layer.kernels.triton.kernels import TritonKernels
    from moe_layer.kernels.triton.launch import Launcher

    device = torch.get_default_device()
    if request.param == "own tiles" or device.type != "cpu":
        return select(backend, device, torch.float32)
    return TritonKernels(Launcher(device, "sm_90", 3))


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(0, 4, 2), (30, 1, 1), (150, 9, 9), (50, 70, 8), (3, 2049, 2)]
)
def test_top_k_breaks_ties_and_ranks_nan_as_torchs_does(kernels, tokens, experts, k):
    odd = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0])
    scores = odd[torch.randint(len(odd), (tokens, experts))]
    scores = scores.where(torch.rand(tokens, experts) < torch.rand(tokens, 1), scores.neg().tanh())
    assert torch.equal(kernels.top_k(scores, k), routing.top_k(scores, k))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(0, 4, 2), (1, 1, 1), (201, 16, 3), (130, 300, 5), (9, 1025, 2)]
)
def test_the_sort_is_torchs_stable_one(kernels, tokens, experts, k, dtype):
    ids = torch.randint(-3, experts + 3, (k, tokens), dtype=dtype).T
    wanted, spare = Routes.sort(ids, experts), kernels.sort_routes(ids, experts, spare=True)
    for got in (kernels.sort_routes(ids, experts), spare.without_spare_rows(len(wanted))):
        assert torch.equal(got.order, wanted.order)
        assert torch.equal(got.offsets, wanted.offsets)
        assert torch.equal(got.slots, wanted.slots)
    assert sorted(spare.order.tolist()) == list(range(ids.numel()))

    known = ids.long().where((ids >= 0) & (ids < experts), -1)
    assert torch.equal(kernels.count_routes(known, experts), wanted.offsets.diff())
    table, values = torch.zeros(ids.shape), torch.randn(len(spare))
    kernels.put(spare, table, values)
    assert torch.equal(wanted.pick(table), values[: len(wanted)])
    assert not table[known < 0].any()


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_routing_weights_and_their_gradient_match_float64(kernels, score, renormalize):
    logits, dprobs = 4 * torch.randn(40, 11), torch.randn(40, 3)
    logits[0], logits[1] = logits[0] - 150, logits[1] + 150  # whose scores leave float32's range
    ids = torch.randint(11, (40, 3))  # with repeats, as a replayed routing may have
    wide = logits.double().requires_grad_()
    wanted = (wide.softmax(1) if score == "softmax" else wide.sigmoid()).gather(1, ids)
    wanted = 2.5 * (wanted / wanted.sum(1, keepdim=True) if renormalize else wanted)
    wanted.backward(dprobs.double())

    kernel = kernels.routing_weights_kernel(logits)
    weighting = routing.Weighting(score, renormalize, 2.5)
    assert error(kernel(logits, ids, weighting, None), wanted) < 1e-6
    assert error(kernel(logits, ids, weighting, dprobs), wide.grad) < 2e-6
    logits[2, ids[2, 0]] = torch.nan
    assert kernel(logits, ids, weighting, None).isnan().any(1).nonzero().tolist() == [[2]]


def test_the_router_trains_alike_on_the_fused_kernels(backend):
    x, dprobs, gradients = torch.randn(20, 16), torch.randn(20, 2), []
    for name in (backend, "reference"):
        torch.manual_seed(0)
        options = {"score": "sigmoid", "routing_scale": 2.0, "num_groups": 2, "top_groups": 1}
        router = MoELayer(MoEConfig(16, 8, 8, 2, backend=name, **options)).router
        router(x).probs.backward(dprobs)
        gradients.append(router.weight.grad)
    assert error(*gradients) < 1e-5


@pytest.mark.parametrize("max_held_bytes", [None, 2000, 0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sums_have_the_same_bits_however_many_terms_are_held(kernels, dtype, max_held_bytes):
    like = torch.empty(0, dtype=dtype)
    ours, wanted = (each.token_sums(like, 14, 24) for each in (kernels, ReferenceKernels()))
    ours.max_held_bytes = max_held_bytes
    # The last token gets nothing, and one term has no rows.
    for first, last, experts in [(0, 13, 2), (0, 5, 2), (5, 5, 2), (5, 9, 0), *[(3, 12, 1)] * 4]:
        routes = Routes.sort(torch.randint(3, (last - first, 2)), experts)
        rows = torch.randn(len(routes), 32, dtype=dtype)[:, :24]
        for sums in (ours, wanted):
            sums.add_rows(rows, routes, slice(first, last))
    assert torch.equal(ours.result(), wanted.result())
    assert torch.equal(ours.result(), wanted.result())  # as when a pass is waited for twice


def test_sums_without_terms_are_zeros(kernels):
    out = torch.ones(5, 16)
    kernels.token_sums(out, 5, 8).write(out[:, :8])
    assert out.sum(0).tolist() == [0] * 8 + [5] * 8


@pytest.mark.parametrize("width", [7, 600])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
def test_rows_for_the_wire_are_aligned_and_hold_every_field(kernels, dtype, width):
    columns = [(20 * torch.randn(9, width)).to(dtype), torch.randn(9, 1), torch.randn(9, 17)]
    fields = [wire.Field(each.dtype, each.shape[1]) for each in columns]
    columns.append(torch.randint(-1, 300, (17, 9)).T)
    fields.append(wire.Field(torch.int32, 17))
    gather = torch.randint(9, (21,))
    with padded_rows():
        places = wire.unpack_rows(kernels.pack_rows(columns, fields, gather), fields)
    for place, column in zip(places, columns, strict=True):
        assert torch.equal(place, column[gather].to(place.dtype))
    assert places[0].stride(0) % 16 == places[0].data_ptr() % 32 == 0


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
def test_a_gpu_reads_the_wires_rows_where_they_lie(backend, dtype):
    from moe_layer.kernels.triton.addresses import row_major
    from moe_layer.kernels.wire import Field, empty_rows, row_bytes, unpack_rows

    fields = [Field(dtype, 128), Field(torch.float32, 1), Field(torch.int32, 3)]
    values, *_ = unpack_rows(empty_rows(5, fields, torch.device("meta")), fields)
    assert values.stride(0) % 16 == values.stride(0) * dtype.itemsize % 32 == 0
    assert row_major(values) is values
    assert row_bytes(fields, for_gpu=False) == 128 * dtype.itemsize + 8 + 16
