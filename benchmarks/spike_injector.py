"""A rank plugin that records each step's loss, and can damage a recipe's weights once.

Every rank scales its weights alike, as after a wrong gradient that the ranks have averaged.
"""

import os
import sys
from pathlib import Path
from typing import Any

from elaunch.worker import metrics
from elaunch.worker.job import Job
from elaunch.worker.link import AgentLink

FACTOR = 4


class RecordingJob(Job):
    def commit(self, state: Any, /, **values: Any) -> None:
        with Path(f"losses-{self.rank}").open("a") as file:
            print(self.step, metrics.read(values)["loss"], file=file)
        if self._attempt() == 0 and str(self.step) == os.environ["DAMAGED_STEP"]:
            damage_torch(state["model"]) if "model" in state else damage_criteo()
        super().commit(state, **values)

    def _attempt(self) -> int:
        assert self._link.rank_context
        return self._link.rank_context.attempt


def damage_torch(model: Any) -> None:
    for weight in model.parameters():
        weight.detach().mul_(FACTOR)


def damage_criteo() -> None:
    """JAX's arrays cannot be changed in place, so the next step gets other ones."""
    learner = sys._getframe(2).f_locals["learner"]
    train = learner.train

    def train_once_damaged(weights: Any, *batch: Any) -> Any:
        learner.train = train
        mlps = sys.modules["jax"].tree.map(lambda each: FACTOR * each, weights.mlps)
        return train(weights._replace(mlps=mlps), *batch)

    learner.train = train_once_damaged


job_class = RecordingJob


def attach(link: AgentLink) -> None:
    pass
