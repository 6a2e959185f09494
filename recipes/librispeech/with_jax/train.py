"""Train a Conformer-CTC on LibriSpeech with JAX."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import elaunch
from elaunch.recipes.common import checks, jax_ranks

from ..batches import Batch
from ..evaluation import evaluate
from ..settings import Settings
from ..sources import introduce, prepare_corpus
from .loader import batch_of_each_shape, training_batches
from .model import Conformer, Weights, ctc_losses, initial_weights
from .optimizers import make_optimizer
from .parallel import summed_over_devices
from .transcriber import Transcriber, evaluation_shapes

State = dict[str, Any]


def main() -> None:
    settings = elaunch.recipe_settings(Settings)
    size = settings.resolved_size()
    corpus = prepare_corpus(settings)  # before joining, so that no rank waits in a collective

    job = elaunch.init("jax")
    checks.row_for_each_rank(size.batch_size, job.world_size)
    if job.rank == 0:
        print(introduce(settings, corpus), flush=True)

    on_cpu = job.device.platform == "cpu"
    mesh = jax_ranks.device_mesh()
    model = Conformer(size, jnp.float32 if on_cpu else jnp.bfloat16)
    optimizer = make_optimizer(settings, mesh)
    jit = partial(jax.jit, out_shardings=jax_ranks.replicated(mesh))

    @jit
    def initial_state(weights: Weights) -> State:
        return {"model": weights, "optimizer": optimizer.init(weights)}

    def loss_of_own_rows(weights: Weights, step: int, batch: Batch, row_weights: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(settings.seed), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(jax_ranks.AXIS))  # for dropout
        return (ctc_losses(model, weights, batch, key) * row_weights).sum() / size.batch_size

    loss_and_gradients = jit(summed_over_devices(mesh, jax.value_and_grad(loss_of_own_rows)))

    # Separate from the gradients, so that it is compiled once and not for each batch shape.
    @partial(jit, donate_argnums=0)
    def update(state: State, gradients: Weights) -> State:
        updates, optimizer_state = optimizer.update(gradients, state["optimizer"], state["model"])
        return {"model": optax.apply_updates(state["model"], updates), "optimizer": optimizer_state}

    def train(state: State, step: int, share: Batch) -> tuple[State, Array]:
        batch, row_weights = jax_ranks.global_batch(mesh, share, size.batch_size)
        loss, gradients = loss_and_gradients(state["model"], step, batch, row_weights)
        return update(state, gradients), loss

    def warm_up(state: State) -> State:
        for share in batch_of_each_shape(corpus.train):
            state, _ = train(state, 0, share)
        return state

    state = initial_state(initial_weights(model, settings.seed))
    state = job.restore(state, warm_up=partial(warm_up, state))

    masking = size.masking if settings.spec_augment else None
    threads = settings.resolved_loader_workers(on_cpu)
    shares = training_batches(job, corpus.train, size.batch_size, settings.seed, masking, threads)
    transcriber = partial(Transcriber, job, mesh, evaluation_shapes(corpus), model)

    for step, share in zip(job.steps(settings.steps), shares, strict=False):
        if step % settings.eval_every == 0:
            evaluate(job, transcriber(state["model"]), corpus, step, settings.eval_sample)

        state, loss = train(state, step, share)
        job.commit(state, loss=loss)

    evaluate(job, transcriber(state["model"]), corpus, job.step, settings.eval_sample, final=True)


if __name__ == "__main__":
    main()
