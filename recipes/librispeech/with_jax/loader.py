"""Feed training batches in a few shapes, the same one on all ranks at each step."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import elaunch

from ..batches import Batch, load_batch
from ..corpus import Utterance
from ..shapes import choose_shapes, smallest_fit
from ..sizes import Masking

MOST_SHAPES = 3


def training_batches(
    job: elaunch.Job,
    utterances: list[Utterance],
    batch_size: int,
    seed: int,
    masking: Masking | None,
    threads: int,
) -> Iterator[Batch]:
    """This rank's share of each batch from the job's current step on."""
    shapes = choose_shapes(utterances, MOST_SHAPES)
    lengths = [utterance.samples for utterance in utterances]
    sampler = partial(job.sampler, len(lengths), batch_size, lengths=lengths, seed=seed)

    def load(own_rows: list[Any], all_rows: list[Any]) -> Batch:
        # Each rank can work out the whole batch, so they agree on its shape with no collective.
        shape = smallest_fit(shapes, (utterances[row] for row in all_rows))
        seeds = [row.seed for row in own_rows]
        return load_batch([utterances[row] for row in own_rows], masking, seeds, shape)

    steps = zip(sampler(), sampler(shard=(0, 1)), strict=True)
    return in_order((partial(load, *rows) for rows in steps), threads)


def batch_of_each_shape(utterances: list[Utterance]) -> list[Batch]:
    """For compiling in advance. Each has only the shortest utterance, which fits every shape."""
    shortest = min(utterances, key=lambda utterance: utterance.samples)
    shapes = choose_shapes(utterances, MOST_SHAPES)
    return [load_batch([shortest], shape=shape) for shape in shapes]


def in_order(loads: Iterable[Callable[[], Batch]], threads: int) -> Iterator[Batch]:
    """Run the loads ahead in threads: a process that has started JAX must not fork."""
    if not threads:
        yield from (load() for load in loads)
        return
    ahead: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for load in loads:
            ahead.append(pool.submit(load))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
