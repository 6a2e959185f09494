"""A script that starts its own two ranks for each worker. Usage: spawning.py HOW [ROUNDS]

HOW is a start method of `mp.spawn`, `process`, `popen`, or `placed` under mpirun or torchrun. With
CATCH set, the parent survives a rank's failure.
"""

import multiprocessing
import os
import subprocess
import sys

import script
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

HOW = sys.argv[1]
WORKER, WORKERS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def train(index, round=0, first=2 * WORKER, size=2 * WORKERS):
    script.RANK = rank = first + index
    print(f"rank {rank} starts")
    script.rank_fault("start")
    dist.init_process_group("gloo", rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = torch.utils.data.DataLoader(
        torch.ones(20, 8), batch_size=2, num_workers=1, multiprocessing_context="fork"
    )
    print(f"rank {rank} trains")
    for step, batch in enumerate(batches, 10 * round):
        script.rank_fault(step)
        model(batch).sum().backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()
    script.note("end", round=round)
    os._exit(0)  # gloo can abort a Python that is shutting down


def start_ranks(round):
    if HOW == "process":
        ranks = [multiprocessing.Process(target=train, args=(i, round)) for i in range(2)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        sys.exit(any(each.exitcode for each in ranks))
    elif HOW == "popen":  # as Lightning does
        if "COPY" not in os.environ:
            subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"COPY": "1"})
        train(int("COPY" in os.environ))
    elif HOW == "placed" and "OMPI_COMM_WORLD_RANK" in os.environ:
        train(int(os.environ["OMPI_COMM_WORLD_RANK"]))
    elif HOW == "placed":
        train(WORKER, first=0, size=WORKERS)
    else:
        mp.start_processes(train, (round,), nprocs=2, start_method=HOW)


if __name__ == "__main__":
    for round in range(int(sys.argv[2]) if sys.argv[2:] else 1):
        try:
            start_ranks(round)
        except mp.ProcessRaisedException:
            if "CATCH" not in os.environ:
                raise
    print("the parent goes on")
    script.RANK = "parent"
    script.rank_fault("after")
