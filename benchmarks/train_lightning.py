"""Lightning for callbacks.py. See training.py."""

import os
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training import EVERY, STYLE, step_notes, work


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = (each for _ in range(6) for each in (nn.Linear(256, 256), nn.Dropout(0.1)))
        self.net = nn.Sequential(*layers)

    def on_train_start(self) -> None:
        self._note = step_notes(self.global_rank)

    def training_step(self, batch: list[torch.Tensor]) -> Any:
        work()
        return (self.net(batch[0]) - batch[0]).square().mean()

    def on_train_batch_end(self, *_: Any) -> None:
        self._note(self.global_step, 0.0)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


torch.manual_seed(0)
callbacks: list[Any] = [ModelCheckpoint("out", every_n_train_steps=int(EVERY))]
if STYLE == "api":
    from elaunch.adapters.lightning import ElaunchCallback

    callbacks.append(ElaunchCallback())
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=10**6,
    callbacks=callbacks,
    logger=False,
    enable_progress_bar=False,
)
saved = [it for it in Path("out").glob("*.ckpt") if it.stat().st_size] if STYLE == "own" else []
loader = DataLoader(TensorDataset(torch.randn(24_000, 256)), batch_size=12, shuffle=True)
trainer.fit(Module(), loader, ckpt_path=max(saved, key=os.path.getmtime, default=None))
