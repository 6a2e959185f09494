"""Small trainings under Trainer and Lightning, with options for each thing that they may use.

Usage: framework_jobs.py trainer|lightning|pytorch_lightning JSON_OPTIONS
"""

import hashlib
import importlib
import json
import os
import random
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

ROWS = 22  # The last batch of an epoch is short, and so is its last step.


class Rows(Dataset):
    def __init__(self, size=ROWS, augment=False, on_load=lambda row: None):
        self.values = torch.randn(size, 4, generator=torch.Generator().manual_seed(1))
        self.augment, self.on_load = augment, on_load

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        self.on_load(row)
        noise = torch.rand(()) + random.random() + np.random.rand() if self.augment else 0
        return {"x": self.values[row] + noise, "labels": torch.tensor(row)}


class Stream(IterableDataset):
    """Shuffles as it goes, with the global generator."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        left = list(range(len(self.rows)))[
            slice(*(worker.id, None, worker.num_workers) if worker else (None,))
        ]
        while left:
            yield self.rows[left.pop(random.randrange(len(left)))]


class Net(nn.Module):
    def __init__(self, observe, dropout=0.3, width=8):
        super().__init__()
        self.first, self.last = nn.Linear(4, width), nn.Linear(width, 1)
        self.drop, self.observe = nn.Dropout(dropout), observe

    def forward(self, x, labels):
        factor = self.observe(labels.tolist()) if self.training else None
        hidden = self.drop(self.first(x.to(self.first.bias.dtype)).tanh())
        return {"loss": (self.last(hidden) - x[:, :1]).square().mean() * (factor or 1)}


def seed_all():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def weights_of(model):
    if any(hasattr(each, "ds_id") for each in model.parameters()):
        with sys.modules["deepspeed"].zero.GatheredParameters(list(model.parameters())):
            return torch.cat([it.detach().float().flatten() for it in model.parameters()]).tolist()
    tensors = [it.full_tensor() if hasattr(it, "full_tensor") else it for it in model.parameters()]
    return torch.cat([each.detach().float().flatten() for each in tensors]).tolist()


def with_lora(net):
    import peft

    return peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["first", "last"]))


def with_trainer(
    observe,
    callback=True,
    data=None,
    net=None,
    callbacks=(),
    train=None,
    lora=False,
    adapt=None,
    **arguments,
):
    """`observe` gets the step and the rows of each training batch. It may return a loss factor."""
    import transformers

    seed_all()
    model = Net(lambda rows: observe(trainer.state.global_step, rows), **net or {})
    model = with_lora(model) if lora else model
    data = dict(data or {})
    rows = Stream(Rows(**data)) if data.pop("stream", False) else Rows(**data)
    defaults = {
        "output_dir": "out",
        "max_steps": 9,
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "logging_steps": 4,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
        "label_names": ["labels"],
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
    }
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        defaults["ddp_backend"] = "gloo"
    if "deepspeed" in arguments:  # This op is optional, and slow to build.
        importlib.import_module("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False
    callbacks = list(callbacks)
    if callback:
        callbacks.append(importlib.import_module("elaunch.adapters.transformers").ElaunchCallback())
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(**defaults | arguments),
        train_dataset=rows,
        eval_dataset=Rows(4, augment=data.get("augment", False)),
        callbacks=callbacks,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if adapt:
        adapt(trainer)
    result = trainer.train(**train or {})
    times = ("runtime", "per_second")
    return {
        "weights": weights_of(model),
        "step": trainer.state.global_step,
        "loss": result.training_loss,
        "best": os.path.basename(trainer.state.best_model_checkpoint or ""),
        "history": [
            {name: value for name, value in entry.items() if not name.endswith(times)}
            for entry in trainer.state.log_history
        ],
    }


def with_lightning(
    observe,
    callback=True,
    data=None,
    net=None,
    callbacks=(),
    loader=None,
    mixin=object,
    validate=False,
    plateau=False,
    lora=False,
    package="lightning",
    fit=None,
    **arguments,
):
    lightning = importlib.import_module(package)
    seed_all()

    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            model = Net(lambda rows: observe(self.global_step, rows), **net or {})
            self.net = with_lora(model) if lora else model
            self.epoch_losses = []

        def training_step(self, batch, index):
            batch = batch[0] if isinstance(batch, list) else batch
            loss = self.net(**batch)["loss"]
            self.log("train", loss, on_epoch=True, on_step=False, batch_size=len(batch["x"]))
            return loss

        def validation_step(self, batch, index):
            self.log("held_out", self.net(**batch)["loss"], batch_size=4, sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
            schedules = torch.optim.lr_scheduler
            if plateau:
                reduce = schedules.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
                return [optimizer], [{"scheduler": reduce, "monitor": "train"}]
            by_step = {"scheduler": schedules.ExponentialLR(optimizer, 0.95), "interval": "step"}
            return [optimizer], [by_step]

    module = type("Module", (Plain,) if mixin is object else (mixin, Plain), {})()
    data = dict(data or {})
    rows = Stream(Rows(**data)) if data.pop("stream", False) else Rows(**data)
    if callable(loader):
        train = loader(rows)
    else:
        shuffle = isinstance(rows, Rows)
        train = DataLoader(rows, **{"batch_size": 3, "shuffle": shuffle} | (loader or {}))
    defaults = {
        "accelerator": "cpu",
        "devices": int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", "1")),
        "max_steps": 9,
        "accumulate_grad_batches": 2,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    callbacks = list(callbacks)
    if callback:
        callbacks.append(importlib.import_module("elaunch.adapters.lightning").ElaunchCallback())
    trainer = lightning.Trainer(callbacks=callbacks, **defaults | arguments)
    options = validate if isinstance(validate, dict) else {}
    held_out = (
        DataLoader(Rows(4, data.get("augment", False)), batch_size=2, **options)
        if validate
        else None
    )
    trainer.fit(module, train, held_out, **fit or {})
    saver = trainer.checkpoint_callback
    return {
        "weights": weights_of(module),
        "step": trainer.global_step,
        "logged": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "best": os.path.basename(saver.best_model_path) if saver else None,
        "extra": getattr(module, "extra", None),
    }


def fsdp2_for_lightning():
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Sharded:
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    world = int(os.environ["WORLD_SIZE"])
    return {"strategy": ModelParallelStrategy(world, 1), "mixin": Sharded}


def main(framework, options):
    from script import note, rank_fault

    errors = []

    def observe(step, rows):
        note("step", step=step, rows=rows, world=int(os.environ["WORLD_SIZE"]))
        if os.environ["WORLD_SIZE"] == "1":
            time.sleep(float(os.environ.get("PACE_ALONE", "0")))
        kind = rank_fault(step)
        errors.extend([1e3] * (kind == "miscalculate"))  # It lasts as long as the process.
        return float("nan") if kind == "nan" else max(errors, default=None)

    def load(row):
        if str(row) == os.environ.get("BAD_ROW"):
            raise ValueError(f"row {row} is corrupt")

    options["data"] = {**options.get("data", {}), "on_load": load}
    if options.get("strategy") == "fsdp2":
        options |= fsdp2_for_lightning()
    if seconds := options.pop("prepare", None):
        options["mixin"] = type("Slow", (), {"prepare_data": lambda self: time.sleep(seconds)})
    if framework == "trainer":
        result = with_trainer(observe, **options)
    else:
        result = with_lightning(observe, package=framework, **options)
    note("end", **result, digest=hashlib.sha256(repr(result).encode()).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
