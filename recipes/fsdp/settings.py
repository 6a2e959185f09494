"""The recipe's settings. Their defaults and meanings are in configs/recipe/fsdp.yaml.

The launcher runs `check` before it starts anything, so nothing here may import a framework.
"""

from dataclasses import dataclass
from typing import Literal

from elaunch import UsageError
from elaunch.recipes.common import checks
from elaunch.recipes.common.cache import cache_folder, check_writable
from elaunch.recipes.common.sizes import with_settings
from elaunch.recipes.common.text.files import find_files

from .sizes import SIZES, Size

ADAM_BETAS = (0.9, 0.95)


@dataclass(frozen=True)
class Settings:
    data: str | None
    steps: int
    size: Literal["tiny", "reference"]
    framework: Literal["torch", "jax"]
    optimizer: Literal["adamw"]
    precision: Literal["auto", "fp32", "bf16"]
    batch_size: int | None
    micro_batch_size: int
    learning_rate: float | None
    warmup_steps: int | None
    weight_decay: float
    max_gradient_norm: float
    ema_decay: float | None
    seed: int
    eval_every: int
    eval_sample: int | None
    cache: str | None
    pipeline_stages: int = 1
    tensor_ranks: int = 1

    def resolved_size(self) -> Size:
        return with_settings(SIZES[self.size], self)

    def uses_bfloat16(self, device_has_it: bool) -> bool:
        return device_has_it if self.precision == "auto" else self.precision == "bf16"

    def evaluates_after(self, steps: int) -> bool:
        return steps % self.eval_every == 0 or steps == self.steps

    def check(self) -> None:
        """Raise UsageError for mistakes that can be found without reading the text."""
        if self.framework == "jax":
            checks.installed("recipe.framework=jax", "jax", "optax", extra="jax-recipes")
        else:
            checks.installed("recipe.framework=torch", "torch", extra="torch")
        checks.positive(
            self, "steps", "batch_size", "micro_batch_size", "eval_every", "eval_sample"
        )
        checks.positive(self, "learning_rate", "warmup_steps", "max_gradient_norm")
        checks.zero_or_more(self, "weight_decay", "seed")
        checks.fraction(self, "ema_decay")
        self._check_split()
        if self.data is not None:
            find_files(self.data)
        check_writable(cache_folder(self.cache, "text"))

    def check_world_size(self, world_size: int) -> None:
        """The launcher calls this too, and runs the job only on node counts that pass."""
        stages, tensor_ranks = self.pipeline_stages, self.tensor_ranks
        shards, left_over = divmod(world_size, stages * tensor_ranks)
        if left_over:
            raise UsageError(
                f"recipe.pipeline_stages={stages} and recipe.tensor_ranks={tensor_ranks} need a "
                f"multiple of {stages * tensor_ranks} ranks, and the job would have {world_size}. "
                "Change them, workers.per_node or the number of nodes."
            )
        checks.row_for_each_rank(self.resolved_size().batch_size, shards)

    def _check_split(self) -> None:
        checks.positive(self, "pipeline_stages", "tensor_ranks")
        size = self.resolved_size()
        if self.framework == "jax" and (self.pipeline_stages, self.tensor_ranks) != (1, 1):
            raise UsageError(
                "this recipe has no pipeline or tensor parallelism in JAX. Leave "
                "recipe.pipeline_stages and recipe.tensor_ranks at 1, or set recipe.framework=torch"
            )
        if self.pipeline_stages > size.layers + 2:
            raise UsageError(
                f"recipe.size={self.size} has {size.layers} blocks, an input layer and an output "
                f"layer, too few for {self.pipeline_stages} stages. "
                f"Set recipe.pipeline_stages={size.layers + 2} or less."
            )
        if size.heads % self.tensor_ranks:
            divisors = [str(n) for n in range(1, size.heads + 1) if size.heads % n == 0]
            raise UsageError(
                f"recipe.tensor_ranks={self.tensor_ranks} does not divide the {size.heads} heads "
                f"of recipe.size={self.size}. Set it to one of {', '.join(divisors)}."
            )
