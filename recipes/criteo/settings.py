"""The recipe's settings. Their defaults and meanings are in configs/recipe/criteo.yaml.

The launcher runs `check` before it starts anything, so nothing here may import NumPy or JAX.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from elaunch import UsageError
from elaunch.recipes.common import checks
from elaunch.recipes.common.cache import cache_folder, check_writable
from elaunch.recipes.common.sizes import with_settings

from .sizes import SIZES, Size
from .splits import find_splits


@dataclass(frozen=True)
class Settings:
    data: str | None
    held_out: str | None
    steps: int
    size: Literal["tiny", "reference"]
    framework: Literal["jax"]
    optimizer: Literal["adam"]
    batch_size: int | None
    learning_rate: float | None
    warmup_steps: int | None
    table_learning_rate: float | None
    seed: int
    eval_every: int
    eval_sample: int
    cache: str | None

    def resolved_size(self) -> Size:
        return with_settings(SIZES[self.size], self)

    def cache_folder(self) -> Path:
        return cache_folder(self.cache, "criteo")

    def check(self) -> None:
        """Raise UsageError for mistakes that can be found from each file's first line."""
        checks.positive(self, "steps", "batch_size", "eval_every", "eval_sample")
        checks.positive(self, "learning_rate", "warmup_steps", "table_learning_rate")
        checks.zero_or_more(self, "seed")
        if self.data is not None:
            find_splits(self.data, self.held_out)
        elif self.held_out is not None:
            raise UsageError("recipe.held_out needs rows to train on too. Set recipe.data.")
        else:
            check_writable(self.cache_folder())
