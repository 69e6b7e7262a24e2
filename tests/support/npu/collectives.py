"""The operators that span ranks, over gloo."""

import os
import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist

from . import streams
from .rules import HALVES, per_token_int8, require, state, unwritten

MB = 2**20


@dataclass
class _Window:
    """What a communicator remembers between calls."""

    stream: streams.Stream
    constants: tuple
    collectives: int = 0
    dispatched: tuple | None = None


_windows = {}
_libraries = {}  # by the name that the operators know them by
_buffer_mb = {}  # of those that have a size of their own


class ProcessGroupHCCL(dist.ProcessGroupGloo):
    """A communicator that torch.distributed knows nothing of."""

    class Options:
        __slots__ = "_timeout", "global_ranks_in_group", "group_id", "hccl_config"

    def __init__(self, store, rank, size, options):
        require(len(options.global_ranks_in_group) == size, "its ranks: none would mean the world")
        super().__init__(store, rank, size, options._timeout)
        self.ranks, self.hccl_name = options.global_ranks_in_group, f"hccl/{options.group_id}"
        config = getattr(options, "hccl_config", {})
        if "hccl_buffer_size" in config:
            require(state["chip"] == "A3", "hccl_buffer_size on A3 only")
            _buffer_mb[self.hccl_name] = config["hccl_buffer_size"]


def get_hccl_comm_name(library, rank):
    require(rank == dist.get_rank(), "the global rank")
    groups = dist.distributed_c10d._world.pg_names
    names = (
        f"hccl/{n}" for g, n in groups.items() if g._get_backend(torch.device("cpu")) is library
    )
    name = library.hccl_name if isinstance(library, ProcessGroupHCCL) else next(names)
    _libraries[name] = (
        weakref.ref(library) if isinstance(library, ProcessGroupHCCL) else lambda: library
    )
    return name


def _group(name, size):
    group = _libraries[name]()
    require(group is not None, "a communicator that is still held")
    require(group.size() == size, "ep_world_size is the group's")
    return group


def _all_to_all(rows, sent, received, group):
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    group.alltoall_base(arrived, rows.contiguous(), received, sent, dist.AllToAllOptions()).wait()
    return arrived


def _swap(table, group):
    return _all_to_all(table, [1] * len(table), [1] * len(table), group)


def _by_expert(counts_WL):
    """The order that takes rows from (rank, expert) to (expert, rank)."""
    experts = torch.arange(counts_WL.shape[1]).repeat(len(counts_WL))
    return experts.repeat_interleave(counts_WL.flatten()).argsort(stable=True)


def _up(count, step):
    return (count + step - 1) // step * step


def _check_distribute(rows, ids, name, ranks, experts, mask, global_bs, comm_alg):
    """Returns the largest batch that any rank may have."""
    (batch, top_k), hidden, chip = ids.shape, rows.shape[1], state["chip"]
    require(rows.dtype in HALVES and rows.is_contiguous(), "contiguous 16-bit rows")
    require(ids.dtype == torch.int32 and ids.is_contiguous(), "contiguous int32 ids")
    require(batch and 0 <= ids.min() <= ids.max() < experts, "some tokens, with ids in range")
    require(ids.sort(1).values.diff(dim=1).all(), "no id twice in a token")
    require(top_k <= 16 and experts <= 1024 and experts % ranks == 0, "top_k and experts")
    require(global_bs % ranks == 0 and global_bs >= batch * ranks, "global_bs")
    if mask is not None:
        require(mask.dtype == torch.bool and mask.shape == ids.shape, "a flag for each route")
        require(global_bs == batch * ranks, "a mask needs equal batches")
    local, batch = experts // ranks, global_bs // ranks
    if chip == "A2" and comm_alg == "hierarchy":
        require(mask is None and batch <= 512 and experts <= 512, "no mask, and 512 of each")
        require(ranks in (16, 32, 64) and hidden <= 10240 and hidden % 32 == 0, "sizes")
        window = (experts + ranks // 4) * _up(batch * (2 * hidden + 16 * _up(top_k, 8)), 512)
        window += 8 * MB
    elif chip == "A2":
        require(comm_alg == "fullmesh" and 0 < batch <= 256, "fullmesh, of at most 256 tokens")
        require(hidden <= 7168 and hidden % 32 == 0, "hidden size")
        require(2 <= ranks <= 8 or ranks in (16, 32, 64, 128, 256), "group size")
        window = 4 * batch * ranks * min(local, top_k) * hidden + 4 * MB
    else:
        require(comm_alg == "" and 0 < batch <= 512, "the default, of at most 512 tokens")
        require(1024 <= hidden <= 8192, "hidden size")
        require(2 <= ranks <= (768 if chip == "A3" else 1024), "group size")
        window = 2 * local * batch * ranks * _up(_up(2 * hidden, 32) + 64, 512)
        window += 2 * (top_k + 1) * batch * _up(2 * hidden, 512)
    available = _buffer_mb.get(name, int(os.environ.get("HCCL_BUFFSIZE", 200)))
    require(window <= available * MB, "HCCL_BUFFSIZE")
    return batch


def _window_of(name, group, *constants):
    stream = streams.current_stream()
    require(stream is not streams.DEFAULT, "a stream of their own")
    window = _windows.setdefault(name, _Window(stream, constants))
    require(window.stream is stream, "one stream for a communicator")
    require(window.constants == constants, "one batch size and algorithm for all layers")
    require(window.collectives == group._get_sequence_number_for_group(), "their own communicator")
    require(len(_windows) == 1, "one such communicator")
    return window


def _active(ids, mask):
    return torch.ones_like(ids, dtype=torch.bool) if mask is None else mask


def npu_moe_distribute_dispatch_v2(
    x, ids, name, ranks, rank, experts, *, x_active_mask=None, expert_scales=None, global_bs=0,
    quant_mode=0, comm_alg="",
):  # fmt: skip
    most = _check_distribute(x, ids, name, ranks, experts, x_active_mask, global_bs, comm_alg)
    group, (batch, top_k), local = _group(name, ranks), ids.shape, experts // ranks
    require(rank == group.rank() and len(x) == batch and quant_mode in (0, 2), "arguments")
    require((expert_scales is not None) == (state["chip"] == "A2"), "expert_scales on A2 only")
    window = _window_of(name, group, most, comm_alg)
    require(window.dispatched is None, "a combine between two dispatches")

    active = _active(ids, x_active_mask)
    slots = active.flatten().nonzero()[:, 0]
    slots = slots[ids.flatten()[slots].argsort(stable=True)]
    sent = ids.flatten()[slots].bincount(minlength=experts).view(ranks, local)
    table = _swap(torch.cat([sent, torch.full((ranks, 1), batch)], dim=1), group)
    received = table[:, :-1]
    require(x_active_mask is None or (table[:, -1] == batch).all(), "a mask needs equal batches")
    counts, order = (sent.sum(1).tolist(), received.sum(1).tolist()), _by_expert(received)
    arrived = _all_to_all(x[slots // top_k], *counts, group)[order]

    capacity = global_bs * min(local, top_k)
    rows = unwritten([capacity, x.shape[1]], torch.int8 if quant_mode else x.dtype)
    scales = unwritten([capacity], torch.float32)
    if quant_mode:
        rows[: len(order)], scales[: len(order)] = per_token_int8(arrived)
    else:
        rows[: len(order)] = arrived
    # Opaque to the caller, so any values do that combine can recognise.
    assist = torch.full([max(batch * top_k, 128 * capacity)], window.collectives, dtype=torch.int32)
    extra = 0 if expert_scales is None else 2 * global_bs * top_k * (ranks // 8)
    ends = torch.cat([received.T.flatten().cumsum(0), torch.zeros(extra)]).int()
    window.dispatched = ids, active, assist, ends, slots, counts, order, expert_scales
    window.collectives = group._get_sequence_number_for_group()
    expand_scales = unwritten([0 if expert_scales is None else capacity], torch.float32)
    results = rows, scales, assist, received.sum(0), ends, ends[:0], expand_scales
    return tuple(streams.current_stream().produce(results))


def npu_moe_distribute_combine_v2(
    rows, ids, assist, ends, expert_scales, name, ranks, rank, experts, *, x_active_mask=None,
    expand_scales=None, global_bs=0, comm_alg="",
):  # fmt: skip
    most = _check_distribute(rows, ids, name, ranks, experts, x_active_mask, global_bs, comm_alg)
    group, (batch, top_k), active = _group(name, ranks), ids.shape, _active(ids, x_active_mask)
    window = _window_of(name, group, most, comm_alg)
    require(window.dispatched is not None, "a dispatch before each combine")
    *given, slots, counts, order, dispatched_scales = window.dispatched
    require(all(map(torch.equal, given, (ids, active, assist, ends))), "dispatch's outputs")
    require(len(rows) == global_bs * min(experts // ranks, top_k), "dispatch's capacity")
    require(expert_scales.dtype == torch.float32 and expert_scales.shape == ids.shape, "fp32 probs")
    require((expand_scales is not None) == (state["chip"] == "A2"), "expand_scales on A2 only")
    if comm_alg == "hierarchy":  # which weighs the rows before they leave their server
        expert_scales = dispatched_scales

    returned = _all_to_all(rows[order.argsort()], *reversed(counts), group)
    terms = returned.double() * expert_scales.flatten()[slots, None]
    y = terms.new_zeros(batch, rows.shape[1]).index_add_(0, slots // top_k, terms)
    y[~active.any(1)] = torch.nan
    window.dispatched, window.collectives = None, group._get_sequence_number_for_group()
    return streams.current_stream().produce([y.to(rows.dtype)])[0]


def _check_fused(x, weight, name, ranks, sent, received, transposed):
    """Returns the group, the [L, D, N] weights, and both tables of counts."""
    require(state["chip"] == "A3" and ranks in (8, 16, 32, 64, 128), "A3, and the group size")
    require(x.dtype in HALVES and weight.dtype == x.dtype, "16-bit operands of one dtype")
    require(x.is_contiguous() and weight.is_contiguous(), "contiguous operands")
    require(len(weight) <= 32 and len(weight) * ranks <= 256, "the number of experts")
    require(len(sent) == len(received) == len(weight) * ranks, "a count per rank and expert")
    require(sum(sent) == len(x) and max(weight.shape) < 65536, "sizes")
    require(name not in _windows, "not the communicator of dispatch_v2")
    group, weight = _group(name, ranks), weight.mT if transposed else weight
    require(x.shape[1] == weight.shape[1], "equal inner sizes")
    sent, received = (torch.tensor(counts).view(ranks, -1) for counts in (sent, received))
    require(torch.equal(_swap(sent, group), received), "the counts that the others send")
    return group, weight, sent, received


def _multiply(rows, weights, counts_WL):
    parts = zip(rows.split(counts_WL.sum(0).tolist()), weights, strict=True)
    return torch.cat([part.float() @ matrix.float() for part, matrix in parts]).to(rows.dtype)


def _send_enough(rows, sent, received, group):
    """Only a rank that is part of a thin pair raises. The others wait for it."""
    sizes = torch.cat([sent.sum(1), received.sum(1)]) * rows.shape[1] * rows.itemsize
    require(2 * MB <= sizes.min() <= sizes.max() <= 100 * MB, "2 to 100 MB for each pair of ranks")
    return _all_to_all(rows, sent.sum(1).tolist(), received.sum(1).tolist(), group)


def npu_alltoallv_gmm(x, *arguments, trans_gmm_weight=False, permute_out_flag=False):
    group, weights, sent, received = _check_fused(x, *arguments, trans_gmm_weight)
    rows = _send_enough(x, sent, received, group)[_by_expert(received)]
    return _multiply(rows, weights, received), None, rows if permute_out_flag else None


def npu_gmm_alltoallv(x, *arguments, trans_gmm_weight=False):
    group, weights, sent, received = _check_fused(x, *arguments, trans_gmm_weight)
    rows = _multiply(x, weights, sent)[_by_expert(sent).argsort()]
    return _send_enough(rows, sent, received, group), None


OPERATORS = [
    npu_moe_distribute_dispatch_v2,
    npu_moe_distribute_combine_v2,
    npu_alltoallv_gmm,
    npu_gmm_alltoallv,
]
