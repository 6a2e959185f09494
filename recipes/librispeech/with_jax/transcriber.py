"""Transcribe utterances for evaluation."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

import elaunch
from elaunch.recipes.common import jax_ranks

from ..batches import Batch, load_batch
from ..corpus import Corpus, Utterance
from ..evaluation import BATCH_SIZE, in_batches
from ..shapes import Shape, choose_shapes, smallest_fit
from ..text import BLANK, decode
from .model import Conformer, Weights, is_real, predict

MOST_SHAPES = 2  # fewer than in training, where padding costs far more


@dataclass(frozen=True)
class Transcriber:
    job: elaunch.Job
    mesh: Mesh
    shapes: list[Shape]
    model: Conformer
    weights: Weights

    def transcribe(self, utterances: list[Utterance]) -> list[tuple[str, str]]:
        """All ranks go through the same batches, so that they run the same programs."""
        batch_size = BATCH_SIZE * self.mesh.size
        pairs = []
        for chunk in in_batches(utterances, batch_size):
            share = [chunk[row] for row in self.job.shard(len(chunk))]
            padded = load_batch(share, shape=smallest_fit(self.shapes, chunk))
            batch, _ = jax_ranks.global_batch(self.mesh, padded, batch_size)
            labels = jax_ranks.own_rows(_likeliest(self.model, self.mesh, self.weights, batch))
            for utterance, row in zip(share, labels.tolist(), strict=False):
                pairs.append((utterance.text, decode(row)))
        return pairs

    def sum_over_ranks(self, counts: tuple[int, ...]) -> list[int]:
        return [int(total) for total in jax_ranks.sum_over_ranks(counts)]


def evaluation_shapes(corpus: Corpus) -> list[Shape]:
    held_out = [utterance for split in corpus.held_out.values() for utterance in split]
    return choose_shapes(corpus.train + held_out, MOST_SHAPES)


@partial(jax.jit, static_argnums=(0, 1))
def _likeliest(model: Conformer, mesh: Mesh, weights: Weights, batch: Batch) -> Array:
    """Each frame's likeliest label, and blanks on the padding."""
    logits, counts = predict(model, weights, batch)
    labels = jnp.where(is_real(counts, logits.shape[1]), logits.argmax(axis=-1), BLANK)
    placed: Array = jax.lax.with_sharding_constraint(labels, jax_ranks.by_rows(mesh))
    return placed
