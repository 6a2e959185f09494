"""Trains a set of DeepSpeed engines for STEPS steps. Its argument names the set.

With COMPARE, it then trains them again without a break. With NEXT_STAGE, each engine with ZeRO uses
another stage. RATE is the learning rate.
"""

import os
import sys

from deepspeed_engines import CASES, build, summary, train
from script import note, rank_fault

import elaunch

job = elaunch.init("torch")
cases, steps = CASES[sys.argv[1]], int(os.environ["STEPS"])


def variant(case):
    stage = int(case[0])
    if stage and "NEXT_STAGE" in os.environ:
        return f"{stage % 3 + 1}{case[1:]}".replace(" init", "")
    return case


def describe(engines):
    return {
        case: summary(engine, ("fp32", "sum" if "adagrad" in case else "exp_avg_sq"))
        for case, engine in engines.items()
    }


# A later start begins with other weights, so that nothing is right by chance.
seed = int(os.environ.get("SEED", "0")) + int(os.environ["TORCHELASTIC_RESTART_COUNT"])
built = {case: build(variant(case), seed, float(os.environ.get("RATE", "0.01"))) for case in cases}
engines = {case: engine for case, (engine, _) in built.items()}
state = job.restore({case: tree for case, (_, tree) in built.items()})
note("start", step=job.step, engines=describe(engines) if job.step else None)
for step in job.steps(steps):
    rank_fault(step)
    for engine in engines.values():
        train(engine, step)
    job.commit(state)
note("end", engines=describe(engines))

if "COMPARE" in os.environ:
    twins = {case: build(case)[0] for case in cases}
    for step in range(steps):
        for engine in twins.values():
            train(engine, step)
    note("undisturbed", engines=describe(twins))
