"""The decoder under FSDP2: each rank keeps some rows of each weight, for any number of ranks."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from elaunch.recipes.common.torch_ranks import has_bf16

from ..batches import Pass
from ..settings import Settings
from ..weights import initial_value
from .model import Decoder


def sharded_decoder(settings: Settings, mesh: DeviceMesh) -> Decoder:
    size = settings.resolved_size()
    with torch.device("meta"):  # so that no rank ever holds the whole model
        model = Decoder(size)
    dtype = torch.bfloat16 if settings.uses_bfloat16(has_bf16(mesh.device_type)) else torch.float32
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for part in (*model.blocks, model):
        # Unless told, the root keeps its gathered weights until a backward pass, and after an
        # evaluation there is none: `job.commit` would get those in place of the shards.
        fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    model.to_empty(device=mesh.device_type)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            whole = torch.from_numpy(initial_value(name, weight.shape, size, settings.seed))
            assert isinstance(weight, DTensor)
            own, rows = weight.to_local(), math.ceil(len(whole) / mesh.size())
            own.copy_(whole[rows * mesh.get_local_rank() :][: len(own)])
    return model


def mean_loss(model: Decoder, passes: Iterable[Pass]) -> torch.Tensor:
    """The loss over all ranks. Unless gradients are off, it also adds its own to the weights'."""
    device = model.tokens.weight.device
    total = torch.zeros((), device=device)
    for windows, parts in passes:
        losses = model(torch.from_numpy(windows).to(device, torch.int64))
        loss = (losses * torch.from_numpy(parts).to(device)).sum()
        if loss.requires_grad:
            (loss * dist.get_world_size()).backward()  # FSDP2 averages over ranks; this is a sum
        total += loss.detach()
    dist.all_reduce(total)
    return total


@torch.no_grad()
def held_out_loss(model: Decoder, passes: Iterable[Pass]) -> float:
    return mean_loss(model, passes).item()
