import pytest
import torch
from support.oracle import FP32_LIMIT, INT8_LIMIT, assert_same_bits, assert_within

from moe_layer.functional import grouped_matmul

pytestmark = [pytest.mark.sanitize, pytest.mark.npu]


def loop(rows, weights, counts):
    parts = [part @ matrix.T for part, matrix in zip(rows.split(counts), weights, strict=True)]
    return torch.cat(parts)


def results(function, rows, weights, counts, dy, **options):
    rows, weights = rows.clone().requires_grad_(), weights.clone().requires_grad_()
    y = function(rows, weights, counts, **options)
    y.backward(dy)
    return {"y": y.detach(), "rows": rows.grad, "weights": weights.grad}


def test_gradcheck():
    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(7, 3), (3, 4, 3)]]
    assert torch.autograd.gradcheck(
        lambda rows, weights: grouped_matmul(rows, weights, [2, 0, 4], precision="float"), inputs
    )


@pytest.mark.parametrize(("precision", "limit"), [("float", FP32_LIMIT), ("int8", INT8_LIMIT)])
@pytest.mark.parametrize("counts", [[1, 127, 129, 0], [0, 0, 0, 0]])
def test_it_matches_the_loop(backend, precision, limit, counts):
    rows, weights, dy = (
        torch.randn(sum(counts), 130),
        torch.randn(4, 33, 130),
        torch.randn(sum(counts), 33),
    )
    got = results(
        grouped_matmul,
        rows,
        weights,
        torch.tensor(counts).int(),
        dy,
        precision=precision,
        backend=backend,
    )
    assert_within(got, results(loop, rows.double(), weights.double(), counts, dy.double()), limit)


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_spare_rows_affect_nothing(backend, precision):
    counts, options = [5, 0, 7, 1], {"precision": precision, "backend": backend}
    for _ in range(2):
        rows, weights, dy = torch.randn(32, 16), torch.randn(4, 24, 16), torch.randn(32, 24)
        rows[13:] = dy[13:] = torch.nan
        wanted = results(grouped_matmul, rows[:13], weights, counts, dy[:13], **options)
        for name in ("y", "rows"):
            wanted[name] = torch.nn.functional.pad(wanted[name], (0, 0, 0, 19))
        assert_same_bits(results(grouped_matmul, rows, weights, counts, dy, **options), wanted)


def test_autocast_takes_mixed_dtypes(backend):
    rows, weights = torch.randn(6, 32), torch.randn(2, 8, 32).half()
    with torch.autocast(rows.device.type, torch.bfloat16):
        got = results(grouped_matmul, rows, weights, [2, 4], torch.ones(6, 8), backend=backend)
    assert [t.dtype for t in got.values()] == [torch.bfloat16, torch.float32, torch.float16]
    assert_within(got, results(loop, rows, weights.float(), [2, 4], torch.ones(6, 8)), INT8_LIMIT)


@pytest.mark.parametrize(
    ("rows", "counts", "kind", "message"),
    [
        (torch.ones(6, 4), [3, 3], ValueError, "rows .*inputs=3"),
        (torch.ones(6, 3).double(), [3, 3], TypeError, "rows must have the dtype of weights"),
        (torch.ones(6, 3), [6], ValueError, "tokens_per_expert .*experts=2"),
        (torch.ones(6, 3), [4, 3], ValueError, "at most the 6 rows"),
        (torch.ones(6, 3), torch.tensor([7, -1]), ValueError, "must be counts"),
        (torch.ones(6, 3), [2.5, 3], TypeError, "tokens_per_expert must be an integer"),
        (torch.ones(6, 3), torch.ones(2), TypeError, "tokens_per_expert must have dtype"),
    ],
)
def test_bad_input_is_named(rows, counts, kind, message):
    with pytest.raises(kind, match=message):
        grouped_matmul(rows, torch.ones(2, 5, 3), counts)
