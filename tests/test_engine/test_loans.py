"""The planner of loans, and the renaming of routes that follows it."""

import random

import pytest
import torch

from moe_layer.engine import cost
from moe_layer.engine.loans import Loan, apply_loans, plan_loans
from moe_layer.kernels import select


def costs_after(loads, ranks, loans, price):
    experts = len(loads) // ranks
    costs = [sum(loads[r * experts : (r + 1) * experts]) for r in range(ranks)]
    for expert, borrower, routes in loans:
        costs[expert // experts] += price - routes
        costs[borrower] += price + routes
    return costs


def test_a_hot_expert_is_shared_out():
    assert plan_loans([900, 100, 0, 0], 2, 1, 10) == ([Loan(0, 1, 500)], 510)
    loans, greatest = plan_loans([1000, 0, 0, 0], 4, 1, 10)
    assert [loan[:2] for loan in loans] == [(0, 1), (0, 2), (0, 3)]
    assert 265 <= greatest <= 270  # the mean, with the six prices, is 265


def test_a_loan_that_does_not_pay_is_not_made():
    assert plan_loans([110, 90], 2, 1, 10) == ([], 110)
    assert plan_loans([10] * 50 + [0] * 50, 2, 4, 10) == ([], 500)
    # The other node stays as busy as before, whatever the first one does.
    assert plan_loans([100, 0, 100, 100], 4, 1, 1, ranks_per_node=2) == ([], 100)


@pytest.mark.parametrize("seed", range(40))
def test_loans_keep_their_limits_and_each_is_needed(seed):
    draw = random.Random(seed)
    ranks, experts = draw.choice([2, 4, 8, 16]), draw.randint(1, 5)
    slots, price, node = draw.randint(1, 3), draw.choice([1, 20, 200]), draw.choice([2, ranks])
    loads = [int(50 * draw.paretovariate(1)) * draw.randint(0, 1) for _ in range(ranks * experts)]
    loans, greatest = plan_loans(loads, ranks, slots, price, node)
    assert greatest == max(costs_after(loads, ranks, loans, price))
    assert all(
        greatest < max(costs_after(loads, ranks, loans[:n], price)) for n in range(len(loans))
    )
    assert len({loan[:2] for loan in loans}) == len(loans)
    for expert, borrower, routes in loans:
        assert routes > price
        assert borrower != expert // experts
        assert borrower // node == expert // experts // node
        assert sum(loan.borrower == borrower for loan in loans) <= slots
        assert sum(loan.routes for loan in loans if loan.expert == expert) <= loads[expert]


def renamed_on_each_rank(ids_WTK, experts, loans):
    kernels = select("reference", ids_WTK.device, torch.float32)
    counts = torch.stack([kernels.count_routes(ids, experts) for ids in ids_WTK])
    return [apply_loans(kernels, loans, r, counts, ids) for r, ids in enumerate(ids_WTK)]


@pytest.mark.parametrize("seed", range(10))
def test_every_route_keeps_its_expert_and_every_loan_gets_its_routes(seed):
    torch.manual_seed(seed)
    ids = (torch.rand(4, 50, 3) ** 4 * 13).long() - 1
    loans, _ = plan_loans(ids[ids >= 0].bincount(minlength=12).tolist(), 4, 2, 1)
    views = renamed_on_each_rank(ids, 12, loans)
    new_ids, slots = torch.stack([view.expert_ids for view in views]), views[0].slots
    assert loans
    assert torch.equal(new_ids < 0, ids < 0)
    for rank, view in enumerate(views):
        borrowed = sorted(loan for loan in loans if loan.borrower == rank)
        for slot, expert in enumerate(
            [*range(3 * rank, 3 * rank + 3), *(b.expert for b in borrowed)]
        ):
            assert (ids[new_ids == rank * slots + slot] == expert).all()
        for slot, loan in enumerate(borrowed, 3):
            assert (new_ids == rank * slots + slot).sum() == loan.routes
            own = min(loan.routes, (ids[rank] == loan.expert).sum())
            assert (new_ids[rank] == rank * slots + slot).sum() == own
        assert view.routes_computed == (new_ids // slots == rank).sum()
        assert view.own_routes == (new_ids[rank] // slots == rank).sum()


def test_moved_routes_come_from_all_parts_of_the_tokens():
    ids = torch.zeros(2, 800, 1, dtype=torch.int64)
    _, borrower = renamed_on_each_rank(ids, 2, [Loan(0, 1, 400)])
    moved = (borrower.expert_ids > 0).view(8, 100).sum(1)
    assert moved.sum() == 400
    assert (moved - 50).abs().max() <= 3


def test_a_faster_link_makes_loans_cheaper():
    sizes = cost.cost_inputs(1024, 512, 2, 16, 8, torch.bfloat16, "int8_full")
    machine = cost.MACHINES["accelerator"]

    def price(gbps, node_size=8):
        return cost.loan_price(sizes, 2, machine, cost.Network.of(gbps, node_size, 8))

    # 4 bytes for each weight at 50 GB/s, against 6 operations at 800e12 a second.
    assert price(400) == 10667
    assert price(400, node_size=4) == price(4000) == 1067
    assert price(None) == price(3600)
