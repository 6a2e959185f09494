"""Trains under Trainer and both Lightning packages, each with its wandb and MLflow loggers."""

import os

import lightning.pytorch
import pytorch_lightning
import torch
import transformers
import wandb
from script import ATTEMPT, rank_fault

from elaunch.adapters import lightning as lightning_adapter
from elaunch.adapters import transformers as transformers_adapter

ROWS = torch.ones(4, 2)


class Model(torch.nn.Linear):
    def forward(self, rows):
        return {"loss": super().forward(rows).square().mean()}


def train_with_trainer():
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=4,
        logging_steps=1,
        use_cpu=True,
        report_to=["wandb", "mlflow"],
        eval_delay=ATTEMPT,  # a parameter that changes
    )
    rows = [{"rows": row} for row in ROWS]
    callbacks = [transformers_adapter.ElaunchCallback()]
    trainer = transformers.Trainer(Model(2, 1), arguments, train_dataset=rows, callbacks=callbacks)
    trainer.evaluate(rows)  # this opens the runs
    trainer.train()


def train_with_lightning(package, wandb_id=None):
    class Regression(package.LightningModule):
        def __init__(self, attempt):
            super().__init__()
            self.save_hyperparameters({"attempt": attempt})
            self.model = Model(2, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.model(batch)["loss"])
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loggers = [
        package.loggers.WandbLogger(id=wandb_id),
        package.loggers.MLFlowLogger(os.environ["MLFLOW_EXPERIMENT_NAME"]),
    ]
    # adapters.auto attaches the other package's callback.
    callbacks = [lightning_adapter.ElaunchCallback()] if package is pytorch_lightning else []
    trainer = package.Trainer(
        max_steps=2,
        logger=loggers,
        callbacks=callbacks,
        enable_checkpointing=False,
        log_every_n_steps=1,
        accelerator="cpu",
    )
    if package is pytorch_lightning:
        loggers[0].watch(torch.nn.Linear(1, 1))  # this opens the run
    trainer.fit(Regression(ATTEMPT), torch.utils.data.DataLoader(ROWS))


train_with_trainer()
wandb.finish()
train_with_lightning(lightning.pytorch)
wandb.finish()
train_with_lightning(pytorch_lightning, wandb_id="mine")
wandb.finish()
rank_fault("end")
