"""Train DLRM on Criteo's click logs. Every rank runs this file."""

import jax

import elaunch
from elaunch.recipes.common.jax_ranks import device_mesh

from .evaluation import evaluate
from .features import load
from .learner import Learner
from .settings import Settings
from .sources import introduce, prepare_splits
from .stream import Position, TrainingStream


def main() -> None:
    settings = elaunch.recipe_settings(Settings)
    size = settings.resolved_size()
    splits = prepare_splits(settings)  # before joining, so that no rank waits in a collective

    job = elaunch.init("jax")
    mesh = device_mesh()
    if job.rank == 0:
        print(introduce(settings, splits, mesh), flush=True)

    learner = Learner(mesh, size, settings.seed)

    def warm_up() -> object:
        first = TrainingStream(splits.train, size.batch_size, Position()).batch(0)
        return learner.train(learner.create(), *load(job, mesh, size, first))

    # Restoring into shapes, not arrays, avoids holding a fresh table and the stored one at once.
    shapes = {"weights": learner.create.eval_shape(), "position": Position()}
    state = job.restore(shapes, warm_up=warm_up)
    is_restored = isinstance(jax.tree.leaves(state["weights"])[0], jax.Array)
    weights = state["weights"] if is_restored else learner.create()
    stream = TrainingStream(splits.train, size.batch_size, state["position"])

    for step in job.steps(settings.steps):
        if step % settings.eval_every == 0:
            evaluate(job, learner, weights, splits.held_out, settings.eval_sample)

        batch, row_weights = load(job, mesh, size, stream.batch(step))
        weights, loss = learner.train(weights, batch, row_weights)
        job.commit({"weights": weights, "position": stream.position}, loss=loss)

    evaluate(job, learner, weights, splits.held_out)


if __name__ == "__main__":
    main()
