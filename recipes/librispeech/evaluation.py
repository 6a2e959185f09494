"""Score the model's transcripts on all ranks together, and print the error rates."""

from dataclasses import astuple
from typing import Protocol

import elaunch

from .corpus import Corpus, Utterance
from .scoring import Errors, count_errors

BATCH_SIZE = 8  # for each device


class Transcriber(Protocol):
    """What evaluation needs of a framework. All ranks call each method together."""

    def transcribe(self, utterances: list[Utterance]) -> list[tuple[str, str]]:
        """(reference, greedy hypothesis) pairs for this rank's part of the utterances."""

    def sum_over_ranks(self, counts: tuple[int, ...]) -> list[int]: ...


def evaluate(
    job: elaunch.Job,
    transcriber: Transcriber,
    corpus: Corpus,
    step: int,
    sample: int,
    *,
    final: bool = False,
) -> None:
    """Score `sample` utterances of each set; when `final`, all of the held-out ones."""
    sets = {"training sample": spread(corpus.train, sample)}
    for name, utterances in corpus.held_out.items():
        sets[f"held-out {name}"] = utterances if final else spread(utterances, sample)
    for name, utterances in sets.items():
        with job.phase("eval"):
            pairs = transcriber.transcribe(utterances)
            errors = Errors(*transcriber.sum_over_ranks(astuple(count_errors(pairs))))
        if job.rank == 0:
            rates = f"WER {errors.wer:.1%}, CER {errors.cer:.1%}"
            print(f"step {step}, {name} ({len(utterances):,} utterances): {rates}", flush=True)
            for reference, hypothesis in pairs[: 3 if final else 1]:
                print(f"   said: {reference}\n  heard: {hypothesis}", flush=True)


def spread(utterances: list[Utterance], count: int) -> list[Utterance]:
    """At most `count` utterances, evenly spaced so that they cover the speakers."""
    count = min(count, len(utterances))
    return [utterances[n * len(utterances) // count] for n in range(count)]


def in_batches(utterances: list[Utterance], size: int) -> list[list[Utterance]]:
    """Shortest first, so that a batch needs little padding."""
    by_length = sorted(utterances, key=lambda utterance: utterance.samples)
    return [by_length[start : start + size] for start in range(0, len(by_length), size)]
