"""Hugging Face's Trainer for callbacks.py. See training.py."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from training import EVERY, STYLE, step_notes, work


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = (each for _ in range(6) for each in (nn.Linear(256, 256), nn.Dropout(0.1)))
        self.net = nn.Sequential(*layers)

    def forward(self, rows: torch.Tensor) -> Any:
        work()
        return {"loss": (self.net(rows) - rows).square().mean()}


class Notes(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._note = step_notes(int(os.environ["RANK"]))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note(state.global_step, 0.0)


def newest_complete() -> str | None:
    """The trainer writes its state last. Its own search would take a half-written checkpoint."""
    states = [it for it in Path("out").glob("checkpoint-*/trainer_state.json") if it.stat().st_size]
    return str(max(states, key=os.path.getmtime).parent) if states else None


torch.manual_seed(0)
arguments = transformers.TrainingArguments(
    "out",
    max_steps=10**6,
    per_device_train_batch_size=12,
    save_steps=int(EVERY),
    save_total_limit=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to=[],
)
data = [{"rows": row} for row in torch.randn(24_000, 256)]
trainer = transformers.Trainer(Model(), arguments, train_dataset=data, callbacks=[Notes()])
if STYLE == "api":
    from elaunch.adapters.transformers import ElaunchCallback

    trainer.add_callback(ElaunchCallback())
trainer.train(newest_complete() if STYLE == "own" else None)
