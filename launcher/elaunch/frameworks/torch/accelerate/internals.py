"""What elaunch reads and sets of Accelerate's private attributes, and how its loaders are built."""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

from accelerate import data_loader
from torch.utils.data import BatchSampler, IterableDataset

from elaunch.frameworks.private_apis import PrivateApi, attach

LOADER_CLASSES = (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher)

_LISTS = {
    "model": "_models",
    "optimizer": "_optimizers",
    "scheduler": "_schedulers",
    "loader": "_dataloaders",
    "registered": "_custom_objects",
}
_PREPARED = PrivateApi(
    "the lists of what an Accelerator has prepared",
    "accelerate",
    (),
    "an Accelerator cannot be stored; put its model, optimizer and scheduler in the tree instead",
)
_LOADERS = PrivateApi(
    "the methods through which its loaders fetch batches",
    "accelerate.data_loader",
    (
        "DataLoaderStateMixin.begin",
        "DataLoaderAdapter._update_state_dict",
        "DataLoaderDispatcher._fetch_batches",
        "GradientState.dataloader_references",
    ),
    "only a loader with use_stateful_dataloader=True can be stored",
    patched=True,
)
_MAX_WRAPPERS = 8


def prepared_by(accelerator: Any) -> dict[str, list[Any]]:
    """Return the objects by kind, or nothing if this version keeps them elsewhere."""
    if not attach(_PREPARED, lambda: [*map(partial(getattr, accelerator), _LISTS.values())]):
        return {}
    return {kind: getattr(accelerator, name) for kind, name in _LISTS.items()}


def skipped_steps(accelerator: Any) -> list[bool]:
    """For each optimizer, whether the scaler skipped its last step."""
    return [bool(vars(each).get("_is_overflow")) for each in accelerator._optimizers]


def set_skipped_steps(accelerator: Any, skipped: list[bool]) -> None:
    for optimizer, flag in zip(accelerator._optimizers, skipped, strict=False):
        optimizer._is_overflow = flag


def is_loader(value: Any) -> bool:
    # A prepared loader gives the class of the loader inside it as its `__class__`.
    return issubclass(type(value), LOADER_CLASSES) and attach(_LOADERS)


def is_dispatcher(loader: Any) -> bool:
    """Whether the first rank reads for all."""
    return issubclass(type(loader), data_loader.DataLoaderDispatcher)


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def is_shared_stream(loader: Any) -> bool:
    """Whether every rank reads the whole stream, and keeps its own rows."""
    return isinstance(loader.dataset, data_loader.IterableDatasetShard)


def reads_per_batch(loader: Any) -> int:
    """How many batches of the inner loader make one that the script gets."""
    if not is_dispatcher(loader) or loader.split_batches or getattr(loader, "submesh_tp", None):
        return 1
    return int(loader.state.num_processes)


def pads_from_first_batch(loader: Any) -> bool:
    """Whether a short last batch is filled with rows that were read at the start of the epoch."""
    return is_dispatcher(loader) and not loader._drop_last and loader.state.num_processes > 1


def drops_last(loader: Any) -> bool:
    return bool(loader._drop_last)


def sampler_attribute(loader: Any) -> str:
    """Name the inner loader's attribute from which it takes each batch's indices."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def samplers_of(loader: Any) -> list[Any]:
    """The script's batch sampler, and the samplers inside it."""
    return _chain(_unsharded(getattr(loader, sampler_attribute(loader))), "sampler")


def datasets_of(dataset: Any) -> list[Any]:
    """The script's dataset, and those inside it."""
    shard = data_loader.IterableDatasetShard
    return [each for each in _chain(dataset, "dataset") if not isinstance(each, shard)]


def rows_per_read(loader: Any) -> int | None:
    """How many of the epoch's rows all ranks take when each reads one batch, if that is fixed."""
    if is_stream(loader):
        ranks = loader.dataset.num_processes if is_shared_stream(loader) else 1
        return int((loader.batch_size or 1) * ranks)
    outer = getattr(loader, sampler_attribute(loader))
    inner = _unsharded(outer)
    if getattr(type(inner), "__iter__", None) is not BatchSampler.__iter__:
        return None
    ranks = 1 if inner is outer or outer.split_batches else outer.num_processes
    return int(inner.batch_size * ranks)


def with_row_sampler(loader: Any, rows: Any) -> Any:
    """Return a copy of the loader's batch sampler that takes its rows from `rows`."""
    outer = copy.copy(getattr(loader, sampler_attribute(loader)))
    if isinstance(outer, data_loader.BatchSamplerShard):
        outer.batch_sampler = copy.copy(outer.batch_sampler)
    _unsharded(outer).sampler = rows
    return outer


def has_workers_running(loader: Any) -> bool:
    return bool(loader.persistent_workers) and loader.base_dataloader._iterator is not None


def drop_iterator(loader: Any) -> None:
    """Forget the iterator that persistent workers or torchdata keep."""
    if loader.use_stateful_dataloader:
        loader.base_dataloader.load_state_dict({})
    loader.base_dataloader._iterator = None


def has_early_iterator(loader: Any) -> bool:
    """`prepare` makes torchdata start the first epoch, before elaunch can see its RNG state."""
    return bool(getattr(loader.base_dataloader, "_initial_iter_for_state_dict", False))


def has_loaded_state(loader: Any) -> bool:
    """Whether torchdata is about to continue from a state dict."""
    return bool(getattr(loader.base_dataloader, "next_iter_state", None))


def load_between_epochs(loader: Any, torchdata_state: dict[str, Any]) -> None:
    """Give the dataset its part of this state. The next iterator starts a new epoch."""
    loader.load_state_dict(torchdata_state | {"_iterator_finished": True})
    loader.base_dataloader.state_dict()  # torchdata loads a state only when it needs an iterator.


@contextlib.contextmanager
def replaced(loader: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Change the inner loader for a moment. It refuses an assignment to some attributes."""
    own = vars(loader.base_dataloader)
    before = {name: own[name] for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        own.update(before)


def _unsharded(sampler: Any) -> Any:
    return sampler.batch_sampler if isinstance(sampler, data_loader.BatchSamplerShard) else sampler


def _chain(outer: Any, attribute: str) -> list[Any]:
    found = [outer]
    while len(found) < _MAX_WRAPPERS:
        if (inner := getattr(found[-1], "__dict__", {}).get(attribute)) is None:
            break
        found.append(inner)
    return found
