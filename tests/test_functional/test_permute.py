"""token_permute and token_unpermute, in Ascend's convention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import here
from torch.autograd import gradcheck
from torch.testing import assert_close

from moe_layer.functional import token_permute, token_unpermute

pytestmark = [pytest.mark.sanitize, pytest.mark.npu]
X = torch.tensor([[1.0], [2.0], [3.0]])
IDS = torch.tensor([[2, 0], [1, 2], [0, 1]])
PROBS = torch.tensor([[0.75, 0.25], [0.5, 0.5], [0.1, 0.9]])
MAP = torch.zeros(3, 3, dtype=torch.bool).scatter(1, IDS, True)
FACTORS = torch.tensor([10.0, 10, 100, 100, 1000, 1000])[:, None]  # each row's expert


def test_a_worked_example_with_its_gradients(backend):
    x, probs, ids, factors = here(X.clone(), PROBS.clone(), IDS, FACTORS)
    x, probs = x.requires_grad_(), probs.requires_grad_()
    rows, indices = token_permute(x, ids, backend=backend)
    assert rows.flatten().tolist() == [1, 3, 2, 3, 1, 2]
    assert (indices.tolist(), indices.dtype) == ([4, 0, 2, 5, 1, 3], torch.int32)
    y = token_unpermute(rows * factors, indices, probs, backend=backend)
    assert_close(y.flatten(), torch.tensor([752.5, 1100, 273]))
    y.backward(torch.tensor([[1.0], [2.0], [4.0]]))
    assert_close(x.grad.flatten(), torch.tensor([752.5, 1100, 364]))
    assert probs.grad.tolist() == [[1000, 10], [400, 4000], [120, 1200]]


def test_without_probs_nothing_is_summed():
    rows, indices = token_permute(X, IDS)
    assert token_unpermute(rows * FACTORS, indices).flatten().tolist() == [
        1000,
        10,
        200,
        2000,
        30,
        300,
    ]


def test_a_range_of_rows():
    rows, indices = token_permute(X, IDS, row_range=(2, 4))
    assert (rows.flatten().tolist(), indices.tolist()) == ([2, 3], [4, 0, 2, 5, 1, 3])
    y = token_unpermute(rows * 100, indices, PROBS, row_range=(2, 4))
    assert_close(y.flatten(), torch.tensor([0.0, 100, 270]))


def test_a_routing_map():
    rows, indices = token_permute(X, routing_map=MAP)
    assert (rows.flatten().tolist(), indices.tolist()) == ([1, 3, 2, 3, 1, 2], [0, 4, 2, 5, 1, 3])
    dense = torch.full((3, 3), torch.nan).scatter(1, IDS, PROBS)
    y = token_unpermute(rows * FACTORS, indices, dense, routing_map=MAP)
    assert_close(y.flatten(), torch.tensor([752.5, 1100, 273]))
    assert token_unpermute(rows, indices, routing_map=MAP).flatten().tolist() == [2, 4, 6]


@pytest.mark.parametrize("row_range", [None, (1, 5)])
@pytest.mark.parametrize("form", ["ids", "map"])
@pytest.mark.parametrize("weighted", [True, False])
def test_gradcheck(row_range, form, weighted):
    ids = torch.tensor([[2, 0], [-1, 2], [0, 1], [-1, -1], [1, 2]])
    routing_map = (ids[..., None] == torch.arange(3)).any(1) if form == "map" else None
    options = {"routing_map": routing_map, "row_range": row_range}
    ids = ids if form == "ids" else None
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda x: token_permute(x, ids, **options)[0], [x])

    rows, indices = token_permute(x.detach(), ids, **options)
    probs = torch.rand(5, 2 if form == "ids" else 3, dtype=torch.float64, requires_grad=True)
    inputs = [rows.requires_grad_(), probs if weighted else None]
    assert gradcheck(lambda rows, probs: token_unpermute(rows, indices, probs, **options), inputs)


@given(
    tokens=st.integers(0, 20),
    top_k=st.integers(1, 4),
    hidden=st.integers(1, 40),
    cut=st.integers(0, 90),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_two_ranges_add_up_to_the_whole(tokens, top_k, hidden, cut, dtype):
    x = torch.randint(-8, 8, (tokens, hidden)).to(dtype).requires_grad_()
    ids = torch.randint(-1, 5, (tokens, top_k))
    probs = torch.randint(1, 4, ids.shape).float().requires_grad_()
    total = 0
    for row_range in ((0, cut), (cut, 100)):
        rows, indices = token_permute(x, ids, row_range=row_range)
        total = total + token_unpermute(rows, indices, probs, row_range=row_range)
    weights = (probs * (ids >= 0)).sum(1, keepdim=True)
    assert torch.equal(total, (x * weights).to(dtype))
    total.sum().backward()
    assert torch.equal(x.grad, weights.to(dtype).expand_as(x))
    assert torch.equal(probs.grad, x.float().sum(1, keepdim=True) * (ids >= 0))


def test_spare_rows_affect_nothing(backend):
    x, ids, probs = here(X, IDS, PROBS.clone())
    rows, indices = token_permute(x, ids, backend=backend)
    padded = torch.cat([rows, torch.full((4, 1), torch.nan)]).requires_grad_()
    indices[0] = -1
    probs.requires_grad_()
    y = token_unpermute(padded, indices, probs, backend=backend)
    y.sum().backward()
    assert_close(y.flatten(), torch.tensor([0.25, 2, 3]))
    assert_close(padded.grad.flatten(), torch.tensor([0.25, 0.1, 0.5, 0.9, 0, 0.5, 0, 0, 0, 0]))
    assert probs.grad.tolist() == [[0, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: token_permute(X), "either expert_ids or routing_map"),
        (lambda: token_permute(X, IDS, routing_map=MAP), "not both"),
        (lambda: token_permute(X, IDS[:2]), "expert_ids .*tokens=3"),
        (lambda: token_permute(X, IDS - 5), "expert_ids must be at least 0"),
        (lambda: token_permute(X, routing_map=MAP.float()), "routing_map must have dtype"),
        (lambda: token_permute(X, IDS, row_range=(4, 2)), "row_range's last must be at least 4"),
        (lambda: token_permute(X, IDS, row_range=3), "row_range must be a pair"),
        (lambda: token_unpermute(X, torch.tensor([0, 3])), r"sorted_indices must be in \[0, 3\)"),
        (lambda: token_unpermute(X, torch.tensor([1, 1])), "a row twice"),
        (lambda: token_unpermute(X, torch.arange(3), PROBS), "3 tokens' 2 routes"),
        (lambda: token_unpermute(X, torch.arange(6), row_range=(0, 4)), "the 4 rows of row_range"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
