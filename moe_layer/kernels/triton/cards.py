"""The makers' published peak rates, dense, for one card of each architecture. None was measured."""

from typing import NamedTuple


class Card(NamedTuple):
    """Rates are per second. bf16's is with float32 sums, which GeForce cards make at half speed."""

    name: str
    int8_ops: float
    bf16_flops: float
    memory_bytes: float
    multiprocessors: int


CARDS = {
    "sm_80": Card("A100 SXM 80 GB", 624e12, 312e12, 2.039e12, 108),
    "sm_86": Card("RTX 3090", 284e12, 71e12, 0.936e12, 82),
    "sm_89": Card("RTX 4090", 661e12, 165e12, 1.008e12, 128),
    "sm_90": Card("H100 SXM", 1979e12, 989e12, 3.35e12, 132),
    "sm_100": Card("B200", 4500e12, 2250e12, 8e12, 148),
    "sm_103": Card("B300", 150e12, 2250e12, 8e12, 148),
    "sm_120": Card("RTX 5090", 838e12, 210e12, 1.792e12, 170),
    "gfx942": Card("MI300X", 2615e12, 1307e12, 5.3e12, 304),
    "gfx950": Card("MI355X", 5033e12, 2517e12, 8e12, 256),
}


def rows_to_repay_packing(card: Card) -> float:
    """The rows per expert at which int8 saves the time that packing 16-bit weights takes.

    Packing reads two bytes of each weight and writes one. Each row then does two operations with
    it. The result is infinite where int8 is the slower type.
    """
    saved_per_row = 2 / card.bf16_flops - 2 / card.int8_ops
    return 3 / card.memory_bytes / saved_per_row if saved_per_row > 0 else float("inf")
