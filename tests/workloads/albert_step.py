"""One step's batch and gradient from the albert recipe's parts, at several micro-batch sizes."""

import json
import sys

import torch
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

job = elaunch.init("torch")
model = DistributedDataParallel(Albert(size))
sampler = job.sampler(len(examples), asked["rows"])
shares = iter(training_batches(examples, sampler, workers=2 - job.rank))
share = [next(shares) for _ in range(asked["step"] + 1)][-1]

results = {}
for micro in asked["micro"]:
    model.zero_grad()
    scaler = LossScaler(torch.float32, job.device)
    loss = accumulate_gradient(model, share, micro, torch.float32, scaler)
    results[micro] = loss.item(), [weights.grad.clone() for weights in model.parameters()]

global_rows = job.sampler(len(examples), asked["rows"], shard=(0, 1)).batch(asked["step"])
seen = {"share": share, "global_rows": global_rows, "weights": model.module.state_dict()}
torch.save(seen | {"results": results}, f"{job.rank}.pt")
torch.distributed.destroy_process_group()
