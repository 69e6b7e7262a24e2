"""A GPTModel with Megatron's DDP, optimizer and schedule. The model may be stock or ours."""

from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from moe_layer import reuse_packed_weights

BYTES = 256
HAVE_TE = find_spec("transformer_engine") is not None


def stock_spec(config: TransformerConfig) -> Any:
    """With Transformer Engine's modules if that is installed, and otherwise with the local ones."""
    return get_gpt_decoder_block_spec(config, HAVE_TE, normalization=config.normalization)


class Trainer:
    """`ddp` are fields of DistributedDataParallelConfig, and `optimizer` of OptimizerConfig.
    `transform` may change the GPTModel before it is wrapped, as by adding adapters."""

    def __init__(
        self,
        config: TransformerConfig,
        spec: Any,
        context: int,
        ddp: dict[str, Any] | None = None,
        transform: Callable[[Any], object] | None = None,
        **optimizer: Any,
    ) -> None:
        config.finalize_model_grads_func = finalize_model_grads
        predicts = config.mtp_num_layers
        self.gpt = GPTModel(
            config,
            spec,
            vocab_size=BYTES,
            max_sequence_length=context,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            mtp_block_spec=get_gpt_mtp_block_spec(config, spec, HAVE_TE) if predicts else None,
        ).to(torch.cuda.current_device())
        if transform is not None:
            transform(self.gpt)
        module = Float16Module(config, self.gpt) if config.bf16 else self.gpt
        usual = {"grad_reduce_in_fp32": True, "delay_wgrad_compute": config.delay_wgrad_compute}
        ddp_config = DistributedDataParallelConfig(**usual | (ddp or {}))
        wrap = FullyShardedDataParallel if ddp_config.use_megatron_fsdp else DistributedDataParallel
        self.model = wrap(config, ddp_config, module)
        if ddp_config.overlap_grad_reduce:
            config.no_sync_func = self.model.no_sync
        optimizer_config = OptimizerConfig(
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=ddp_config.use_distributed_optimizer,
            overlap_param_gather=ddp_config.overlap_param_gather,
            **optimizer,
        )
        self.optimizer = get_megatron_optimizer(optimizer_config, [self.model])

    def step(self, micro_batches: Sequence[Tensor]) -> tuple[float, float]:
        """Takes this rank's windows of context + 1 bytes. Returns the mean loss and the gradient's
        norm before clipping."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        with reuse_packed_weights(self.model):
            loss = self._run(micro_batches, forward_only=False)
        _, norm, _ = self.optimizer.step()
        return loss, float(norm)

    @torch.no_grad()
    def evaluate(self, micro_batches: Sequence[Tensor]) -> float:
        self.model.eval()
        with reuse_packed_weights(self.model):
            loss = self._run(micro_batches, forward_only=True)
        self.model.train()
        return loss

    def _run(self, micro_batches: Sequence[Tensor], forward_only: bool) -> float:
        sequences, window = micro_batches[0].shape
        results = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=iter(micro_batches),
            model=self.model,
            num_microbatches=len(micro_batches),
            seq_length=window - 1,
            micro_batch_size=sequences,
            forward_only=forward_only,
        )
        # Only the last pipeline stage has results.
        sums = [sum(float(result["loss"]) for result in results), len(results)]
        totals = torch.tensor(sums, dtype=torch.float64, device=torch.cuda.current_device())
        dist.all_reduce(totals)
        return float(totals[0] / totals[1])


def _forward(
    micro_batches: Iterator[Tensor], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Any]:
    """The overlap schedule asks for a plan of the forward pass, and runs that piece by piece."""
    windows = next(micro_batches).to(torch.cuda.current_device())
    tokens, labels = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    counted = torch.ones_like(labels, dtype=torch.float32)
    run = model.build_schedule_plan if return_schedule_plan else model
    return run(tokens, positions, None, labels=labels, loss_mask=counted), _loss


def _loss(per_token: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    count = torch.tensor(per_token.numel(), dtype=torch.int32, device=per_token.device)
    return per_token.float().sum(), count, {"loss": per_token.detach().float().mean()}
