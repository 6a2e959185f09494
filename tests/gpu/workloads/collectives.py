"""An unchanged script whose only progress is its collectives. Usage: collectives.py MODE

sums       all-reduces, on a communicator that is created as the group is joined
lazy       the same, but the first all-reduce creates it
impatient  the same as sums, with a timeout of the script's own
batches    each all-reduce follows a batch of a send and a receive
stages     each step is a send from rank 1, then one back, with no collective
pipeline   many sends and receives, and then fewer all-reduces, slowly
"""

import datetime
import sys
import time

import torch
import torch.distributed as dist
from device import BACKEND, DEVICE, ON_GPU, keep_flight_records, synchronize
from script import RANK, note, rank_fault
from sharing import share_the_gpu

MODE, PEER = sys.argv[1], 1 - RANK

share_the_gpu()
mine = torch.full([256], RANK + 1.0, device=DEVICE)
theirs = torch.empty_like(mine)
options = {"device_id": DEVICE} if ON_GPU and MODE != "lazy" else {}
if MODE == "impatient":
    options["timeout"] = datetime.timedelta(seconds=20)
dist.init_process_group(BACKEND, **options)
keep_flight_records()

for _ in range(50 if MODE == "pipeline" else 0):
    dist.recv(theirs, PEER) if RANK else dist.send(mine, PEER)
    synchronize()
    time.sleep(0.02)

for step in range(32 if MODE == "pipeline" else 20):
    if MODE == "stages":
        # Too large for NCCL's buffers, so a send lasts until it is received.
        large = torch.zeros(1 << 24, device=DEVICE)
        sends_first = (RANK == 1) != (rank_fault(step) == "swap")
        for call in (dist.send, dist.recv) if sends_first else (dist.recv, dist.send):
            call(large, PEER)
        total = large[0].item()
        continue
    if MODE == "batches":
        batch = [dist.P2POp(dist.isend, mine, PEER), dist.P2POp(dist.irecv, theirs, PEER)]
        for request in dist.batch_isend_irecv(batch):
            request.wait()
        assert theirs[0].item() == PEER + 1
    if rank_fault(step) == "astray":
        # It waits to receive. A sender's data could pass for its part of the all-reduce.
        dist.broadcast(torch.zeros(1 << 22, device=DEVICE), src=PEER)
        synchronize()
    summed = mine.clone()
    dist.all_reduce(summed)
    total = summed[0].item()
    time.sleep(1 if MODE == "pipeline" else 0.02)

note("end", total=total)
dist.destroy_process_group()
