"""A small decoder-only transformer over bytes, with an MoE layer in every block.

Shapes: B sequences, S positions, H hidden size, V byte values.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer import MoEConfig, MoELayer

VOCABULARY = 256
HEAD_SIZE = 32


def rotary(heads: Tensor) -> Tensor:
    """Turns pairs of a head's values by an angle that grows with the position."""
    positions = torch.arange(heads.shape[-2], device=heads.device)
    speeds = 1000 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device=heads.device)
    angles = positions[:, None] * speeds
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Attention(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.out = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x_BSH: Tensor) -> Tensor:
        q, k, v = self.qkv(x_BSH).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: MoEConfig, group: "dist.ProcessGroup") -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.hidden_size, bias=False)
        self.attention = Attention(config.hidden_size)
        self.moe_norm = nn.LayerNorm(config.hidden_size, bias=False)
        self.moe = MoELayer(config, group)

    def forward(self, x_BSH: Tensor) -> Tensor:
        x_BSH = x_BSH + self.attention(self.attention_norm(x_BSH))
        return x_BSH + self.moe(self.moe_norm(x_BSH))


class ByteModel(nn.Module):
    def __init__(self, config: MoEConfig, blocks: int, group: "dist.ProcessGroup") -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, config.hidden_size)
        nn.init.normal_(self.embedding.weight, std=0.3)
        self.blocks = nn.Sequential(*(Block(config, group) for _ in range(blocks)))
        self.norm = nn.LayerNorm(config.hidden_size, bias=False)
        self.head = nn.Linear(config.hidden_size, VOCABULARY, bias=False)

    def forward(self, bytes_BS: Tensor) -> Tensor:
        """Logits [B, S, V] of each next byte."""
        return self.head(self.norm(self.blocks(self.embedding(bytes_BS))))

    def losses(self, windows: Tensor) -> Tensor:
        """Nats for each byte of `windows` [B, S + 1] but the first."""
        logits_BSV = self(windows[:, :-1])
        return F.cross_entropy(logits_BSV.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")

    def moe_layers(self) -> list[MoELayer]:
        return [module for module in self.modules() if isinstance(module, MoELayer)]
