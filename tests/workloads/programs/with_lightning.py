"""A regression under Lightning's DDP. With `own`, it has the callback.

Its extra state can only be pickled, which leaves the callback only Lightning's own checkpoints.
"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from script import note, rank_fault


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        rank_fault(self.global_step)
        note("step", step=self.global_step)
        return self.validation_step(batch)

    def validation_step(self, batch):
        return (self.layer(batch) - batch[:, :1]).square().mean()

    def get_extra_state(self):
        return slice(3)

    def set_extra_state(self, state):
        assert state == slice(3)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.pytorch.utilities.rank_zero_only(note)("first rank")
lightning.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(40, 8), batch_size=4)
if sys.argv[1] == "own":
    from elaunch.adapters.lightning import ElaunchCallback

    callbacks, last = [ElaunchCallback()], None
else:
    callbacks = [ModelCheckpoint("out", save_last=True)]
    last = "out/last.ckpt" if os.path.exists("out/last.ckpt") else None
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=int(sys.argv[2]),
    callbacks=callbacks,
    enable_progress_bar=False,
)
trainer.fit(Regression(), loader, loader, ckpt_path=last, weights_only=False)
note("end", step=trainer.global_step)
