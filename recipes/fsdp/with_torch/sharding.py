"""Builds this rank's part of the decoder: its stage, split among tensor ranks, then under FSDP2."""

import math

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from ..settings import Settings
from ..weights import initial_value
from .layout import Layout
from .model import Decoder


def sharded_decoder(settings: Settings, layout: Layout, source: Decoder | None = None) -> Decoder:
    """The weights are copies of those of `source`, or else the initial values."""
    size = settings.resolved_size()
    with torch.device("meta"):  # so that no rank ever holds the whole model
        model = Decoder(size, *layout.stage)
    if layout.tensor:
        for block in model.blocks:
            parallelize_module(block, layout.tensor, _tensor_plan())
    policy = MixedPrecisionPolicy(param_dtype=layout.dtype, reduce_dtype=torch.float32)
    for part in (*model.blocks, model):
        # By default the root keeps its gathered weights until a backward pass. An evaluation has
        # none, so `job.commit` would get the gathered weights instead of the shards.
        fully_shard(part, mesh=layout.shards, mp_policy=policy, reshard_after_forward=True)
    model.to_empty(device=layout.device)
    if source is not None:
        model.load_state_dict(source.state_dict())
        return model
    with torch.no_grad():
        for name, weight in model.named_parameters():
            whole = torch.from_numpy(initial_value(name, weight.shape, size, settings.seed))
            assert isinstance(weight, DTensor)
            weight.to_local().copy_(_own_part(whole, weight))
    return model


def _tensor_plan() -> dict[str, ParallelStyle]:
    """For one block. Every tensor rank has a copy of the norms, and of the embeddings."""
    return {
        # This matrix holds all queries, then all keys, then all values. So a rank's rows are not
        # whole heads, and the output is gathered before it is split by head.
        "attention_in": ColwiseParallel(output_layouts=Replicate()),
        "attention": PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(3), use_local_output=True
        ),
        "attention_out": RowwiseParallel(),
        "mlp_in": ColwiseParallel(),
        "mlp_out": RowwiseParallel(),
    }


def _own_part(whole: torch.Tensor, weight: DTensor) -> torch.Tensor:
    """The mesh's last axis splits first: FSDP2 shards the part that a tensor rank has."""
    mesh = weight.device_mesh
    for axis in reversed(range(mesh.ndim)):
        if (dim := getattr(weight.placements[axis], "dim", None)) is not None:
            length = math.ceil(whole.shape[dim] / mesh.size(axis))
            start = length * mesh.get_local_rank(axis)
            whole = whole.movedim(dim, 0)[start : start + length].movedim(0, dim)
    return whole
