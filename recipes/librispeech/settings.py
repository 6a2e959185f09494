"""The recipe's settings. Their defaults and meanings are in configs/recipe/librispeech.yaml.

The launcher runs `check` before it starts anything, so this imports no NumPy and no framework.
"""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from elaunch import UsageError
from elaunch.recipes.common import checks
from elaunch.recipes.common.cache import cache_folder, check_writable
from elaunch.recipes.common.sizes import with_settings

from .catalog import NAMED_SETS
from .layout import find_splits
from .sizes import SIZES, Size

# Each framework's packages, and the extra that installs them.
_NEEDS = {
    "torch": (["torch", "soundfile"], "librispeech"),
    "jax": (["jax", "flax", "optax", "soundfile"], "jax-recipes"),
}


@dataclass(frozen=True)
class Settings:
    data: str | None
    steps: int
    size: Literal["tiny", "small", "reference"]
    framework: Literal["torch", "jax"]
    optimizer: Literal["adamw", "shampoo"]
    batch_size: int | None
    learning_rate: float | None
    warmup_steps: int | None
    weight_decay: float
    max_gradient_norm: float
    spec_augment: bool
    seed: int
    eval_every: int
    eval_sample: int
    loader_workers: int | None
    cache: str | None
    mirror: str

    def resolved_size(self) -> Size:
        return with_settings(SIZES[self.size], self)

    def resolved_loader_workers(self, on_cpu: bool) -> int:
        if self.loader_workers is not None:
            return self.loader_workers
        return 0 if on_cpu else 4  # on a CPU they would compete with training

    def cache_folder(self) -> Path:
        return cache_folder(self.cache, "librispeech")

    def check(self) -> None:
        """Raise UsageError for mistakes that can be found without reading the corpus."""
        if self.optimizer == "shampoo" and self.framework != "jax":
            raise UsageError("recipe.optimizer=shampoo is only in JAX. Add recipe.framework=jax.")
        packages, extra = _NEEDS[self.framework]
        checks.installed(f"recipe.framework={self.framework}", *packages, extra=extra)
        checks.positive(self, "steps", "batch_size", "learning_rate", "warmup_steps")
        checks.positive(self, "max_gradient_norm", "eval_every", "eval_sample")
        checks.zero_or_more(self, "weight_decay", "seed", "loader_workers")
        if self.data is not None and self.data not in NAMED_SETS:
            _check_data_folder(self.data)
        if not self.mirror.startswith(("http://", "https://")):
            raise UsageError(f"recipe.mirror must be an http(s):// address, not {self.mirror!r}")
        check_writable(self.cache_folder())


def _check_data_folder(data: str) -> None:
    choices = f"Give a LibriSpeech folder, or a set to download: {', '.join(NAMED_SETS)}."
    if not data:
        raise UsageError(f"recipe.data is empty. {choices}")
    folder = Path(data).expanduser()
    try:
        if folder.is_dir():
            find_splits(folder)
            return
        is_file = folder.exists()
    except OSError as error:
        raise UsageError(f"recipe.data: cannot read {error.filename}: {error.strerror}") from None
    if is_file:
        raise UsageError(f"recipe.data: {folder} is a file; unpack it if need be. {choices}")
    close = difflib.get_close_matches(data.lower(), NAMED_SETS, n=1)
    advice = f"Did you mean recipe.data={close[0]}?" if close else choices
    raise UsageError(f"recipe.data: there is no folder or named set {data!r}. {advice}")
