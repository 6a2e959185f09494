"""Small DeepSpeed engines in many configurations, for the workloads that store them."""

import contextlib
import gc
import hashlib
import logging

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils
from torch import nn

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It is optional, and slow to build.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Any CPU can do it, if slowly.
utils.logger.setLevel(logging.ERROR)
gc.freeze()  # DeepSpeed collects garbage many times for each engine.

# A case's name is its ZeRO stage, followed by options.
CASES = {
    "few": ["2 bf16 optimizer", "3 bf16 init config"],
    "many": [
        "0 optimizer",
        "0 fp16 client",
        "1 client",
        "1 bf16 fp32-gradients",
        "1 fp16 fp32-gradients config",
        "2 model optimizer round-robin aligned",
        "2 bf16 fp32-gradients adagrad",
        "2 fp16 offload client",
        "3 client",
        "3 fp16 init optimizer",
        "3 bf16 offload config",
    ],
    "rare": [
        "0 autocast",
        "2 autocast",
        "1 bf16 unmanaged",
        "2 unmanaged overlap",
        "3 bf16 unmanaged overlap",
        "2 bf16 bf16-master",
        "3 bf16 bf16-master",
        "2 bf16 fp32-gradients offload",
        "1 offload",
        "3 hpz",
    ],
    # DeepSpeed compiles these optimizers when they are first used.
    "compiled": ["0 bf16 native", "2 bf16 native", "2 offload native", "3 bf16 offload native"],
}
ACCUMULATION_STEPS = 3


class Net(nn.Module):
    """Its sizes divide evenly among no number of ranks, and one weight is tied and one frozen."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied, self.frozen = (nn.Linear(7, 7) for _ in range(4))
        self.convolution, self.last = nn.Conv1d(1, 5, 3), nn.Linear(25, 1)
        self.tied.weight = self.second.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("mean", torch.zeros(7).float())  # zero.Init would cast it.

    def forward(self, x):
        self.mean = (0.9 * self.mean + 0.1 * x.mean(0)).to(self.mean.dtype)
        x = x - self.mean.to(x.dtype)
        for layer in (self.first, self.second, self.tied, self.frozen):
            x = layer(x).tanh()
        return self.last(self.convolution(x[:, None]).flatten(1))


def config_of(case, rate=0.01):
    stage, *options = case.split()
    zero = {
        "stage": int(stage),
        "reduce_bucket_size": 100,
        "allgather_bucket_size": 100,
        "sub_group_size": 30,
        "stage3_param_persistence_threshold": 10,
        "round_robin_gradients": "round-robin" in options,
        "parameter_alignment": "aligned" in options,
        "overlap_comm": "overlap" in options,
        "zero_hpz_partition_size": 2 if "hpz" in options else 1,
    }
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": ACCUMULATION_STEPS,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "managed_gradient_accumulation": "unmanaged" not in options,
        "torch_autocast": {"enabled": "autocast" in options, "dtype": "float16"},
        "bf16": {
            "enabled": "bf16" in options,
            "check_grad_overflow": "unchecked" not in options,
            "bf16_master_weights_and_grads": "bf16-master" in options,
            "bf16_optimizer_states": "bf16-master" in options,
        },
        "fp16": {"enabled": "fp16" in options, "initial_scale_power": 8, "loss_scale_window": 2},
    }
    if "offload" in options:
        zero["offload_optimizer"] = {"device": "cpu"}
        zero |= {"offload_param": {"device": "cpu"}} if stage == "3" else {}
    if "fp32-gradients" in options:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if "config" in options or "native" in options:
        settings = {"lr": rate, "torch_adam": "config" in options}
        config["optimizer"] = {"type": "AdamW", "params": settings}
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 20}}
    return config


def build(case, seed=0, rate=0.01):
    """Return an engine, and the tree that a script would make of it."""
    options, config = case.split(), config_of(case, rate)
    torch.manual_seed(seed)
    sharding = deepspeed.zero.Init(config_dict_or_path=config) if "init" in options else None
    with sharding or contextlib.nullcontext():
        net = Net()
    named = list(net.named_parameters())
    groups = [
        {"params": [each for name, each in named if name.endswith("weight")]},
        {"params": [each for name, each in named if name.endswith("bias")], "weight_decay": 0.0},
    ]
    client = scheduler = None
    if "optimizer" not in config:
        client = (torch.optim.Adagrad if "adagrad" in options else torch.optim.AdamW)(groups, rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(client, 0.9)
    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=net,
        model_parameters=None if client else groups,
        optimizer=client,
        lr_scheduler=scheduler,
        config=config,
    )
    tree = {"model": net if "model" in options else engine}
    if "optimizer" in options:
        tree |= {"optimizer": optimizer, "scheduler": scheduler}
    return engine, ({"optimizer": client} | tree if "client" in options else tree)


def loss_of(engine, step):
    x = torch.randn(4, 7, generator=torch.Generator().manual_seed(64 * step + dist.get_rank()))
    loss = (engine(x.to(engine.get_data_types()[0])).float() - 1).square().mean()
    # This overflow is among the accumulated gradients at the commits of steps 7 and 8.
    is_scaled = engine.fp16_enabled() or engine.torch_autocast_enabled()
    return loss * 1e6 if is_scaled and step == 6 else loss


def train(engine, step):
    engine.backward(loss_of(engine, step))
    if engine.managed_gradient_accumulation() or (step + 1) % ACCUMULATION_STEPS == 0:
        engine.step()
    # DeepSpeed's accessors would otherwise see the moments of only the first group.
    if getattr(engine.optimizer, "_hp_optimizer_states_linked", False):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def digest(tensor):
    return hashlib.sha1(tensor.detach().float().numpy().tobytes()).hexdigest()[:8]


def weights_of(engine):
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return {name: each.detach().clone() for name, each in engine.module.named_parameters()}


def summary(engine, keys=("fp32", "exp_avg", "exp_avg_sq")):
    """Describe an engine through DeepSpeed's own accessors. Every rank must call this."""
    found = {name: digest(each) for name, each in weights_of(engine).items()}
    for name, each in engine.module.named_parameters():
        for key in keys if each.requires_grad and engine.zero_optimization() else ():
            if key == "fp32":
                found[f"{name} {key}"] = digest(utils.safe_get_full_fp32_param(each))
            else:
                found[f"{name} {key}"] = digest(utils.safe_get_full_optimizer_state(each, key))
    counters = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
    found |= {name: getattr(engine, name) for name in counters}
    return found | {"rates": engine.get_lr(), "scale": engine._get_optimizer_loss_scale() or 1}
