"""Score the held-out rows on all ranks together, and print the result."""

import elaunch
from elaunch.recipes.common.jax_ranks import own_rows, sum_over_ranks

from .features import load
from .files import DataFile
from .learner import Learner, Weights
from .scoring import ScoreSums
from .stream import in_batches, one_pass


def evaluate(
    job: elaunch.Job,
    learner: Learner,
    weights: Weights,
    files: list[DataFile],
    limit: int | None = None,
) -> ScoreSums:
    """Score all rows, or the first `limit`, holding one batch at a time."""
    mine = ScoreSums()
    with job.phase("eval"):
        for rows in in_batches(one_pass(files, limit), learner.size.batch_size):
            batch, row_weights = load(job, learner.mesh, learner.size, rows)
            logits = learner.predict(weights, batch)
            real = own_rows(row_weights) > 0
            mine.add(own_rows(batch.labels)[real], own_rows(logits)[real])
        total = ScoreSums(sum_over_ranks(mine.counts), float(sum_over_ranks(mine.loss)))
    if job.rank == 0:
        print(f"step {job.step}, held out ({total.rows:,} rows): {_scores(total)}", flush=True)
    return total


def _scores(sums: ScoreSums) -> str:
    if not sums.rows:
        return "nothing to score"
    auc = "undefined, as all labels are the same" if sums.auc is None else f"{sums.auc:.4f}"
    return f"log loss {sums.log_loss:.4f}, AUC {auc}"
