"""Score the weights and their average on the held-out text, on all ranks together."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .batches import Batches, Pass


def evaluate(
    batches: Batches,
    step: int,
    state: Mapping[str, Any],
    mean_loss: Callable[[Any, Iterable[Pass]], float],
) -> dict[str, float]:
    """Print the losses per token, and return them as metrics for `job.commit`."""
    with batches.job.phase("eval"):
        plain, averaged = (mean_loss(state[name], batches.held_out()) for name in ("model", "ema"))
    if batches.job.rank == 0:
        print(f"step {step}, held-out loss {plain:.4f}, with EMA {averaged:.4f}", flush=True)
    return {"held_out_loss": plain, "ema_loss": averaged}
