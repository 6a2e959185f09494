"""Checks cases of `accelerate_loops` on a group of plain processes.

Usage: accelerate_ranks.py exact CASE...   or   accelerate_ranks.py LAST_STEP CASE...
"""

import gc
import sys
from pathlib import Path

from accelerate import PartialState
from accelerate_loops import train
from script import note

import elaunch
from elaunch.checkpoint.group import joined_group

sys.path.append(str(Path(__file__).parents[1] / "checkpoint"))
from jobs import job_at, run_with_crashes

mode, *cases = sys.argv[1:]
if any("zero" in case for case in cases):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It is slow to build.
    gc.freeze()  # DeepSpeed collects garbage many times for each engine.

elaunch.init("torch")
PartialState(cpu=True)
group = joined_group()
for case in cases:
    if mode == "exact":
        expected = train(job_at(f"{case}/whole", group=group), case, 20)
        resumed = run_with_crashes(
            lambda job, case=case: train(job, case, 20), f"{case}/run", [2, 7, 8, 10], group
        )
        assert resumed.steps == {n: it for n, it in expected.steps.items() if n >= 10}, case
        assert resumed.digest == expected.digest, case
    else:
        result = train(job_at(case, group=group), case, int(mode))
        rows = {step: [int(row[0]) for row in seen[0]] for step, seen in result.steps.items()}
        note(case, rows=rows)
