"""Transcribe utterances on all ranks together, and print the error rates."""

from dataclasses import astuple

import torch
import torch.distributed as dist

import elaunch

from .batches import load_batch
from .corpus import Corpus, Utterance
from .model import Conformer, predict
from .scoring import Errors, count_errors
from .text import decode

BATCH_SIZE = 8


def evaluate(
    job: elaunch.Job,
    model: Conformer,
    corpus: Corpus,
    step: int,
    sample: int,
    *,
    final: bool = False,
) -> None:
    """Score `sample` utterances of each set; when `final`, all of the held-out ones.

    `model` is the bare module: ranks run unequal numbers of batches, which DDP does not allow.
    """
    sets = {"training sample": spread(corpus.train, sample)}
    for name, utterances in corpus.held_out.items():
        sets[f"held-out {name}"] = utterances if final else spread(utterances, sample)
    for name, utterances in sets.items():
        with job.phase("eval", timeout="30m"):
            share = [utterances[row] for row in job.shard(len(utterances))]
            pairs = transcribe(model, share, job.device)
            counts = torch.tensor(astuple(count_errors(pairs)), device=job.device)
            dist.all_reduce(counts)
        if job.rank == 0:
            errors = Errors(*counts.tolist())
            rates = f"WER {errors.wer:.1%}, CER {errors.cer:.1%}"
            print(f"step {step}, {name} ({len(utterances):,} utterances): {rates}", flush=True)
            for reference, hypothesis in pairs[: 3 if final else 1]:
                print(f"   said: {reference}\n  heard: {hypothesis}", flush=True)


def spread(utterances: list[Utterance], count: int) -> list[Utterance]:
    """At most `count` utterances, evenly spaced so that they cover the speakers."""
    count = min(count, len(utterances))
    return [utterances[n * len(utterances) // count] for n in range(count)]


@torch.no_grad()
def transcribe(
    model: Conformer, utterances: list[Utterance], device: torch.device
) -> list[tuple[str, str]]:
    """(reference, greedy hypothesis) pairs, shortest first. Draws no random numbers."""
    by_length = sorted(utterances, key=lambda utterance: utterance.samples)
    pairs = []
    model.eval()
    for start in range(0, len(by_length), BATCH_SIZE):
        chunk = by_length[start : start + BATCH_SIZE]
        log_probabilities, counts = predict(model, load_batch(chunk), device)
        likeliest = log_probabilities.argmax(dim=-1).tolist()
        for utterance, labels, count in zip(chunk, likeliest, counts.tolist(), strict=True):
            pairs.append((utterance.text, decode(labels[:count])))
    model.train()
    return pairs
