"""Two JAX processes: mpirun's, or with an argument children that import JAX only as they run."""

import multiprocessing
import sys

import script


def train(**place):
    import jax
    from jax.experimental import multihost_utils

    jax.distributed.initialize(**place)
    script.RANK = jax.process_index()
    for step in range(10):
        script.rank_fault(step)
        multihost_utils.process_allgather(jax.jit(lambda x: x + 1)(jax.numpy.ones(2)))


if __name__ == "__main__" and not sys.argv[1:]:
    train()
elif __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process
    ranks = [process(target=train, kwargs={"num_processes": 2, "process_id": i}) for i in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
