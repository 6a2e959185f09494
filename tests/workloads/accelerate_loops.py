"""An Accelerate loop in many set-ups. Each word of a case changes one thing."""

import collections
import hashlib
import itertools
import random

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    DDPCommunicationHookType,
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    DistributedType,
    FullyShardedDataParallelPlugin,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

ROWS, EPOCHS = 43, 3
Result = collections.namedtuple("Result", "digest steps loaded")


class Rows:
    """Each row begins with its number."""

    def __init__(self, words):
        self.words, self.loaded = words, []
        self.generator = np.random.default_rng(5)

    def __len__(self):
        return ROWS

    def __getitem__(self, number):
        self.loaded.append(number)
        row = torch.tensor([number, number % 3, number % 5, 1.0])
        if "augment" in self.words:
            row[3] = torch.rand(()) + random.random() + np.random.rand() + self.generator.random()
        return row


class Stream(IterableDataset):
    def __init__(self, words):
        self.rows, self.words, self.epoch = Rows(words), words, 0
        self.loaded = self.rows.loaded

    def __len__(self):
        return ROWS

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        numbers, worker = list(range(ROWS)), get_worker_info()
        random.Random(self.epoch).shuffle(numbers)
        return numbers[worker.id :: worker.num_workers] if worker else numbers

    def __iter__(self):
        for number in self.order():
            row = self.rows[number]
            if "python-noise" in self.words:  # Nothing else draws from this RNG.
                row[3] = random.random()
            yield row


class StatefulStream(Stream):
    position = passes = 0

    def __iter__(self):
        for number in self.order()[self.position :]:
            self.position += 1
            yield self.rows[(number + self.passes) % ROWS]
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Buckets:
    """A batch sampler with batches of several sizes, which counts its own epochs."""

    epoch = 0

    def __len__(self):
        return 18

    def __iter__(self):
        self.epoch += 1
        numbers = iter(random.Random(self.epoch).sample(range(ROWS), ROWS))
        return ([*itertools.islice(numbers, 1 + n % 3)] for n in range(len(self)))


class Total:
    value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def make_loader(words):
    kind = StatefulStream if "own-state" in words else Stream if "stream" in words else Rows
    options = {"batch_size": 6 if "split" in words else 2, "drop_last": "drop" in words}
    if "buckets" in words:
        options = {"batch_sampler": Buckets()}
    elif kind is Rows:
        options["shuffle"] = True
    if "generator" in words:
        options["generator"] = torch.Generator().manual_seed(3)
    if {"workers", "persistent"} & words:
        options |= {"num_workers": 2, "persistent_workers": "persistent" in words}
    return DataLoader(kind(words), **options)


def make_accelerator(words):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    config = DataLoaderConfiguration(
        split_batches="split" in words,
        dispatch_batches=True if "dispatch" in words else False if "shard" in words else None,
        use_seedable_sampler="seedable" in words,
        use_stateful_dataloader="stateful" in words,
    )
    defaults = {"cpu": True, "gradient_accumulation_steps": 3, "dataloader_config": config}
    defaults |= {"mixed_precision": "bf16" if "bf16" in words else "no"}
    defaults |= {"rng_types": ["torch", "generator"]} if "sync-rng" in words else {}
    if "hook" in words:
        hook = {"comm_hook": DDPCommunicationHookType.POWER_SGD}
        hook["comm_state_option"] = {"start_powerSGD_iter": 2, "min_compression_rate": 0.5}
        defaults["kwargs_handlers"] = [DistributedDataParallelKwargs(**hook)]
    if stage := next((int(word[4]) for word in words if word.startswith("zero")), None):
        zero = {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
        plugin = {"zero_optimization": zero, "gradient_accumulation_steps": 3}
        plugin["train_micro_batch_size_per_gpu"] = 2
        defaults |= {"cpu": False, "deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=plugin)}
    accelerator = Accelerator(**defaults)
    if "fsdp" in words:  # Accelerate selects it only on a GPU.
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=False)
        accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
    if "scaler" in words:  # Accelerate makes one only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    return accelerator


def endless(loader):
    while True:
        yield from loader


def train(job, case, steps=30, before_step=lambda step: None):
    """Return a digest of the model, what each step saw, and the rows that this process loaded."""
    words = set(case.split())
    accelerator = make_accelerator(words)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Dropout(0.3), nn.Tanh(), nn.Linear(7, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1 if "seedable" in words else 1 + job.rank)
    plain, total = make_loader(words), Total()
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(
        model, optimizer, scheduler, plain, make_loader(words & {"split"})
    )
    accelerator.register_for_checkpointing(total)
    tree = {"accelerator": accelerator}
    if "alone" not in words:
        tree |= {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    early = iter(loader) if "early" in words else None
    dtype = next(model.parameters()).dtype  # DeepSpeed does not cast the inputs.
    state, seen = job.restore(tree), {}
    if "peek" in words:
        next(iter(loader))

    def train_step(step, batch):
        before_step(step)
        with accelerator.accumulate(model):
            loss = (model((batch / ROWS).to(dtype)) - batch[:, 1:2]).square().mean()
            accelerator.backward(loss * (float("inf") if "scaler" in words and step == 4 else 1))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        total.value += scheduler.get_last_lr()[0]
        flags = accelerator.sync_gradients, accelerator.optimizer_step_was_skipped
        seen[step] = (batch.tolist(), *flags, total.value)
        if "evaluate" in words and step % 5 == 2:  # It leaves the other loader unfinished.
            seen[step] += ([batch.tolist() for batch in itertools.islice(held_out, 2)],)
        job.commit(state)

    try:
        if {"epochs", "cut"} & words:
            length = 5 if "cut" in words else len(loader)
            for epoch in range(EPOCHS):
                for step, batch in zip(job.steps((epoch + 1) * length), loader, strict=False):
                    train_step(step, batch)
        else:
            batches = itertools.chain(early or (), endless(loader))
            for step in job.steps(steps):
                train_step(step, next(batches))
    finally:  # Workers that the garbage collector finds take seconds to end.
        if loader.num_workers and loader._iterator is not None:
            loader._iterator._shutdown_workers()
    model.eval()
    with torch.no_grad():
        outputs = model(torch.eye(4, dtype=dtype)).float().numpy()
    return Result(hashlib.sha256(outputs).hexdigest(), seen, plain.dataset.loaded)
