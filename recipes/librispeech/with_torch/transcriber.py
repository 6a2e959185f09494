"""Transcribe utterances for evaluation."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

import elaunch

from ..batches import load_batch
from ..corpus import Utterance
from ..evaluation import BATCH_SIZE, in_batches
from ..text import decode
from .model import Conformer, predict


@dataclass(frozen=True)
class Transcriber:
    job: elaunch.Job
    model: Conformer  # not wrapped in DDP, because ranks run unequal numbers of batches

    @torch.no_grad()
    def transcribe(self, utterances: list[Utterance]) -> list[tuple[str, str]]:
        """Draws no random numbers, so evaluation does not change the training."""
        share = [utterances[row] for row in self.job.shard(len(utterances))]
        pairs = []
        self.model.eval()
        for chunk in in_batches(share, BATCH_SIZE):
            log_probabilities, counts = predict(self.model, load_batch(chunk), self.job.device)
            likeliest = log_probabilities.argmax(dim=-1).tolist()
            for utterance, labels, count in zip(chunk, likeliest, counts.tolist(), strict=True):
                pairs.append((utterance.text, decode(labels[:count])))
        self.model.train()
        return pairs

    def sum_over_ranks(self, counts: tuple[int, ...]) -> list[int]:
        totals = torch.tensor(counts, device=self.job.device)
        dist.all_reduce(totals)
        return totals.tolist()
