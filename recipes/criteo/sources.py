"""Get the files that `recipe.data` asks for: the user's own, or synthetic clicks."""

from jax.sharding import Mesh

from .settings import Settings
from .splits import Splits, describe, find_splits
from .synthetic import synthetic_days
from .table import shard_count


def prepare_splits(settings: Settings) -> Splits:
    data = settings.data or str(synthetic_days(settings.cache_folder()))
    return find_splits(data, settings.held_out)


def introduce(settings: Settings, splits: Splits, mesh: Mesh) -> str:
    """What the user should know before reading any figure."""
    lines = []
    if settings.data is None:
        lines += [
            "These are synthetic clicks, not Criteo's: they only show that training works.",
            "For real ones: elaunch +recipe=criteo recipe.data=FOLDER run.name=clicks",
        ]
    size = settings.resolved_size()
    shards, devices = shard_count(mesh, size.table_rows), mesh.size
    copies = f", each on {devices // shards} devices" if shards < devices else ""
    lines += [
        f"training on {describe(splits.train)}; holding out {describe(splits.held_out)}",
        f"the table is {size.table_rows:,} rows of {size.width}, in {shards} shard(s){copies}",
    ]
    return "\n".join(lines)
