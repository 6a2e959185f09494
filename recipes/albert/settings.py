"""The recipe's settings. Their defaults and meanings are in configs/recipe/albert.yaml.

The launcher runs `check` before it starts anything, so nothing here may import NumPy or torch.
"""

from dataclasses import dataclass
from typing import Literal

from elaunch.recipes.common import checks
from elaunch.recipes.common.cache import cache_folder, check_writable
from elaunch.recipes.common.sizes import with_settings
from elaunch.recipes.common.text.files import find_files

from .sizes import SIZES, Size


@dataclass(frozen=True)
class Settings:
    data: str | None
    steps: int
    size: Literal["tiny", "reference"]
    framework: Literal["torch"]
    optimizer: Literal["lamb"]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    batch_size: int | None
    micro_batch_size: int | None
    learning_rate: float | None
    warmup_steps: int | None
    weight_decay: float
    max_gradient_norm: float
    seed: int
    eval_every: int
    eval_sample: int
    loader_workers: int | None
    cache: str | None

    def resolved_size(self) -> Size:
        return with_settings(SIZES[self.size], self)

    def check(self) -> None:
        """Raise UsageError for mistakes that can be found without reading the text."""
        checks.positive(self, "steps", "batch_size", "micro_batch_size", "learning_rate")
        checks.positive(self, "warmup_steps", "max_gradient_norm", "eval_every", "eval_sample")
        checks.zero_or_more(self, "weight_decay", "seed", "loader_workers")
        if self.data is not None:
            find_files(self.data)
        check_writable(cache_folder(self.cache, "text"))
