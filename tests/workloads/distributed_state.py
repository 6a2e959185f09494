"""Runs each case undisturbed and with a crash at every step, and notes this rank's results."""

import contextlib
import io
import os

import torch
import torch.distributed as dist
from jobs import run_with_crashes
from script import note
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

import elaunch
from elaunch.checkpoint.group import joined_group

STEPS = 6

torch.compiler.set_stance("force_eager")
rank = elaunch.init("torch").rank
mesh = init_device_mesh("cpu", (dist.get_world_size(),))


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def batch(step):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + rank))


def trained(model, optimizer=None, every=1, around=lambda step: contextlib.nullcontext()):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.1)

    def train(step):
        with around(step):
            loss = (model(batch(step)) - 1).square().mean()
            loss.backward()
        if (step + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return loss

    return {"model": model, "optimizer": optimizer}, train


def gradients_under_no_sync():
    model = DDP(mlp(), gradient_as_bucket_view=True)
    syncs = contextlib.nullcontext
    return trained(model, every=3, around=lambda n: (syncs if n % 3 == 2 else model.no_sync)())


def sharded_gradients():
    return trained(fully_shard(mlp(), mesh=mesh), every=3)


def power_sgd():
    model = DDP(mlp())
    hook = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(hook, powerSGD_hook.powerSGD_hook)
    return trained(model)


def buffers_outside_ddp():
    teacher = nn.BatchNorm1d(8)
    state, train = trained(DDP(mlp()))

    def step_with_teacher(step):
        teacher(batch(step))
        return train(step) + teacher.running_mean.sum()

    return {**state, "teacher": teacher}, step_with_teacher


def zero_redundancy():
    model = DDP(mlp())
    optimizer = ZeroRedundancyOptimizer(model.module[0].parameters(), torch.optim.Adam, lr=0.1)
    state, train = trained(model, optimizer)

    def add_a_group(step):
        if step == 2:
            optimizer.add_param_group({"params": list(model.module[2].parameters()), "lr": 0.01})
        return train(step)

    return state, add_a_group


class RowMomentum(torch.optim.Optimizer):
    """Its state is sharded, but does not have its parameter's shape."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rows = weight.grad.sum(1, keepdim=True) + self.state[weight].get("rows", 0)
            self.state[weight]["rows"] = rows
            weight -= 0.01 * rows


def factored_moments_of_shards():
    model = fully_shard(nn.Linear(8, 4, bias=False), mesh=mesh)
    return trained(model, RowMomentum(model.parameters(), {}))


def subclass_moments_of_shards():
    from torchao.optim import AdamW8bit

    model = fully_shard(nn.Linear(8, 1024), mesh=mesh)
    return trained(model, AdamW8bit(model.parameters()))


def subclass_weights_in_shards():
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Float8Weight

    model = nn.Linear(8, 4, bias=False)
    model.weight = nn.Parameter(
        Float8Weight(model.weight.data, LinearMMConfig(), torch.float8_e4m3fn)
    )
    fully_shard(model, mesh=mesh)

    def train(step):
        return model.weight._local_tensor._tensor.mul_(1.5).add_(rank).sum()

    return {"model": model}, train


def sharded_arrays_in_per_rank():
    state, train = trained(fully_shard(mlp(), mesh=mesh))
    return {"stage": elaunch.PerRank(state)}, train


def a_sharded_array_that_appears_and_grows():
    kept = {"model": fully_shard(mlp(), mesh=mesh)}

    def train(step):
        before = kept["table"].full_tensor() if step else torch.ones(2)
        kept["table"] = distribute_tensor(torch.cat([before, before[-1:] + 1]), mesh, [Shard(0)])
        return kept["table"].to_local().sum()

    return {"kept": kept}, train


def whole(case):
    def script(job):
        torch.manual_seed(0)
        state, train = case()
        results = []
        state = job.restore({**state, "results": elaunch.PerRank(results)})
        for step in job.steps(STEPS):
            results.append(train(step).item())
            job.commit(state)
        return results

    return script


for case in (
    gradients_under_no_sync,
    sharded_gradients,
    power_sgd,
    buffers_outside_ddp,
    zero_redundancy,
    factored_moments_of_shards,
    subclass_moments_of_shards,
    subclass_weights_in_shards,
    sharded_arrays_in_per_rank,
    a_sharded_array_that_appears_and_grows,
):
    name, group = case.__name__, joined_group()
    with contextlib.redirect_stderr(io.StringIO()) as output:
        undisturbed = run_with_crashes(whole(case), f"{name}-undisturbed", [], group)
        resumed = run_with_crashes(whole(case), name, range(1, STEPS), group)
    warning = next((line for line in output.getvalue().splitlines() if "elaunch: warn" in line), "")
    note("case", name=name, undisturbed=undisturbed, resumed=resumed, warning=warning)

# ZeRO's partitions load into a plain optimizer, and so on any number of ranks.
torch.manual_seed(0)
model = DDP(mlp())
state, train = trained(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
train(0)
elaunch.save(state, "zero")
state["optimizer"].consolidate_state_dict()
if rank == 0:
    plain = elaunch.load("zero", trained(mlp())[0])["optimizer"]
    torch.testing.assert_close(
        plain.state_dict()["state"], state["optimizer"].state_dict()["state"], rtol=0, atol=0
    )
dist.barrier()
os._exit(0)  # gloo can deadlock as DDP's reducers are freed
