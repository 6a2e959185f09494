"""The ranks as one device mesh, with the axes: pipeline stages, FSDP shards, tensor ranks."""

from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import elaunch
from elaunch.recipes.common.torch_ranks import has_bf16

from ..settings import Settings


@dataclass(frozen=True)
class Layout:
    """Each mesh holds the ranks along one axis from this rank. An unused axis is None."""

    stages: DeviceMesh | None
    shards: DeviceMesh
    tensor: DeviceMesh | None
    device: torch.device
    dtype: torch.dtype  # of the forward and backward passes

    @property
    def stage(self) -> tuple[int, int]:
        """This rank's stage, and the number of stages."""
        return (self.stages.get_local_rank(), self.stages.size()) if self.stages else (0, 1)

    @property
    def data_shard(self) -> tuple[int, int]:
        """For `job.indices`. Ranks that differ only in stage or tensor rank need the same rows."""
        return self.shards.get_local_rank(), self.shards.size()

    @property
    def description(self) -> str:
        axes = {
            "shards of each weight": self.shards,
            "pipeline stages": self.stages,
            "tensor ranks": self.tensor,
        }
        return ", ".join(f"{name}: {mesh.size()}" for name, mesh in axes.items() if mesh)

    def rank_of(self, stage: int) -> int:
        """The rank in `stage` that has the same shard and tensor rank as this one."""
        assert self.stages
        return int(self.stages.mesh[stage])


def make_layout(job: elaunch.Job, settings: Settings) -> Layout:
    stages, tensor = settings.pipeline_stages, settings.tensor_ranks
    settings.check_world_size(job.world_size)
    if torch.__version__ < "2.7":  # torch compares these as versions
        _check_old_torch(job.device, is_split=stages * tensor > 1)
    # Tensor ranks communicate the most, so they are the last axis: neighbours on one node.
    sizes = {"stages": stages, "shards": job.world_size // (stages * tensor), "tensor": tensor}
    used = {name: size for name, size in sizes.items() if size > 1 or name == "shards"}
    mesh = init_device_mesh(job.device.type, tuple(used.values()), mesh_dim_names=tuple(used))
    return Layout(
        stages=mesh["stages"] if stages > 1 else None,
        shards=mesh["shards"],
        tensor=mesh["tensor"] if tensor > 1 else None,
        device=job.device,
        dtype=torch.bfloat16 if settings.uses_bfloat16(has_bf16(job.device.type)) else torch.float,
    )


def _check_old_torch(device: torch.device, is_split: bool) -> None:
    if is_split:
        raise elaunch.UsageError(
            f"recipe.pipeline_stages and recipe.tensor_ranks need torch 2.7 or later, not "
            f"{torch.__version__}. Upgrade torch, or leave both at 1"
        )
    if device.type == "cpu":
        raise elaunch.UsageError(
            f"FSDP2 in torch {torch.__version__} needs a GPU. Upgrade to torch 2.7 or later, or "
            "add recipe.framework=jax"
        )
