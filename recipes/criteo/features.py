"""Turn a global batch of text into the model's inputs, split over the devices."""

from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from numpy.typing import NDArray

import elaunch
from elaunch.recipes.common.jax_ranks import global_batch, sum_over_ranks

from .files import CATEGORIES
from .parsing import Clicks, parse
from .sizes import Size
from .stream import Batch, rows_in


class Features(NamedTuple):
    """NumPy arrays for a rank's share, or JAX arrays for the global batch."""

    labels: Any  # [rows]
    dense: Any  # [rows, 13]
    ids: Any  # [rows, 26]: rows of the table


def load(job: elaunch.Job, mesh: Mesh, size: Size, batch: Batch) -> tuple[Features, Any]:
    """Parse this rank's share. Returns the global batch, and weights that are 0 for its padding."""
    try:
        clicks = parse(rows_in(batch, job.shard(sum(map(len, batch)))))
    except elaunch.UsageError:
        clicks = None
    # All ranks refuse a malformed row together, or the others would fail in a collective.
    if sum_over_ranks(int(clicks is None)) or clicks is None:
        parse(batch)  # raises, naming the row
        raise elaunch.UsageError("the nodes' data files differ. Copy the same ones to each.")
    return global_batch(mesh, features_of(clicks, size.table_rows), size.batch_size)


def features_of(clicks: Clicks, table_rows: int) -> Features:
    dense = np.sign(clicks.integers) * np.log1p(np.abs(clicks.integers))
    # All columns share one table, so the column is hashed along with the value.
    keys = clicks.categories * np.uint64(CATEGORIES) + np.arange(CATEGORIES, dtype=np.uint64)
    ids = _scramble(keys) % np.uint64(table_rows)
    return Features(
        clicks.labels.astype(np.float32), dense.astype(np.float32), ids.astype(np.int32)
    )


def _scramble(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. Changing the hash makes the tables in checkpoints useless."""
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> np.uint64(31)
