"""Feed training batches through a torch DataLoader."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from elaunch import UsageError
from elaunch.recipes.common.torch_ranks import loader

from ..batches import Batch, load_batch
from ..corpus import Utterance
from ..sizes import Masking


@dataclass(frozen=True)
class _Speech(Dataset[Any]):
    utterances: list[Utterance]
    masking: Masking | None

    def __getitems__(self, rows: list[Any]) -> Batch | UsageError:
        # The sampler's rows are ints with a `seed`, which is the same after a resume.
        seeds = [row.seed for row in rows]
        try:
            return load_batch([self.utterances[row] for row in rows], self.masking, seeds)
        except UsageError as error:
            # Not raised, because DataLoader would put a traceback into the error's message.
            return error


def training_batches(
    utterances: list[Utterance], sampler: Any, masking: Masking | None, workers: int
) -> Iterator[Batch]:
    """The batches that `sampler`, from `job.sampler`, picks from the job's current step on."""
    for batch in loader(_Speech(utterances, masking), sampler, workers):
        if isinstance(batch, UsageError):
            raise batch
        yield batch
