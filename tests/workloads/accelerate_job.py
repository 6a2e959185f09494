"""Trains one case of `accelerate_loops` under the launcher, and then again without a break."""

import os
import sys
import types

from accelerate import PartialState
from accelerate_loops import train
from script import note, rank_fault

import elaunch

if "ACCELERATE_FIRST" in os.environ:
    PartialState(cpu=True)  # An Accelerator makes this first.
job = elaunch.init("torch")
result = train(job, sys.argv[1], before_step=rank_fault)

plain = types.SimpleNamespace(rank=job.rank, restore=dict, steps=range, commit=dict)
note("end", first=min(result.steps), same=result.digest == train(plain, sys.argv[1]).digest)
