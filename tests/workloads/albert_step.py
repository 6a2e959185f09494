"""One step's batch and gradient from the albert recipe's parts, however the batch is divided."""

import json
import os
import sys

import torch
import torch._dynamo
from torch.multiprocessing import start_processes
from torch.nn.parallel import DistributedDataParallel

import elaunch
from elaunch.recipes.albert.examples import Examples
from elaunch.recipes.albert.loader import training_batches
from elaunch.recipes.albert.model import Albert
from elaunch.recipes.albert.objective import accumulate_gradient
from elaunch.recipes.albert.precision import LossScaler
from elaunch.recipes.albert.sizes import Size
from elaunch.recipes.common.text.corpus import open_corpus

asked = json.loads(sys.argv[1])
size = Size(**asked["size"])
corpus = open_corpus(None, size.vocabulary, asked["cache"])
examples = Examples(corpus.train, corpus.vocabulary, size.length)


def run_rank(rank, world_size, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=world_size, MASTER_PORT=str(port))
    job = elaunch.init("torch")
    torch.manual_seed(0)
    model = DistributedDataParallel(Albert(size))
    sampler = job.sampler(len(examples), asked["rows"])
    shares = iter(training_batches(examples, sampler, workers=2 - rank))
    share = [next(shares) for _ in range(asked["step"] + 1)][-1]

    results = {}
    for micro in asked["micro"]:
        model.zero_grad()
        scaler = LossScaler(torch.float32, job.device)
        loss = accumulate_gradient(model, share, micro, torch.float32, scaler)
        results[micro] = loss.item(), [weights.grad.clone() for weights in model.parameters()]

    seen = {"share": share, "weights": model.module.state_dict(), "results": results}
    torch.save(seen, f"{rank}-of-{world_size}.pt")
    torch.distributed.destroy_process_group()


# Forked, so that all ranks of all groups share the cost of importing torch.
for world_size, port in asked["ports"].items():
    start_processes(run_rank, (world_size, port), int(world_size), start_method="fork")
