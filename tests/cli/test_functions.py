"""`elaunch.launch` with a function."""

import argparse
import functools
import json
import subprocess
import sys
import threading

import pytest
import torch

import elaunch
from elaunch.cli import function_call
from elaunch.cli.function_identity import arguments_of, name_of, words_of
from elaunch.forkserver.leading_imports import LeadingImports
from elaunch.protocol.plan import FUNCTION_TARGET
from harness import free_port, workload

DEFINITIONS = """
import dataclasses, json, os, pickle, sys
import numpy as np
import elaunch
from script import note, rank_fault  # Only the notebook's sys.path has this module.

START = 3

@dataclasses.dataclass
class Config:
    steps: int
    tags: frozenset = frozenset("abcdef")

INIT = Config.__init__

def make(rate):
    def train(config):
        job = elaunch.init("torch")
        state = job.restore({"total": np.full(2, START, float)})
        note("start", step=job.step, has_ray="ray" in sys.modules)
        for step in job.steps(config.steps):
            if rank_fault(step):
                raise ValueError("in the cell")  # This comment is in the source alone.
            state["total"] += rate
            job.commit(state)
        return pickle.loads(pickle.dumps(config)), state["total"][0]
    return train

def show(status):
    config, total = status["results"][0]
    assert Config.__init__ is INIT
    print("shown", json.dumps([status["run_dir"], type(config) is Config, total]))
"""


def notebook(launcher, *cells, **env):
    return launcher.run([sys.executable, workload("notebook"), *cells], **env)


def shown(run):
    return [json.loads(line[6:]) for line in run.output.splitlines() if line.startswith("shown ")]


@pytest.mark.slow
def test_a_cells_function_restarts_and_resumes_in_another_kernel(launcher, tmp_path):
    first = "show(elaunch.launch(make(2), [Config(6)], settings={'checkpoint.every': 2}))"
    run = notebook(launcher, DEFINITIONS, first, RANK_FAULTS="own 0 5", PYTHONHASHSEED=1).finish()
    assert shown(run) == [[str(tmp_path / "runs/train"), True, 15]]
    assert len(run.notes("rank_fault")) == 1
    log = (tmp_path / "runs/train/logs/attempt-0/rank-0.log").read_text()
    for text in (log, json.dumps(run.status("runs/train")) + run.output):
        assert "This comment is in the source alone" in text

    other = """
try:
    elaunch.launch(make(5), [Config(6)])
except elaunch.UsageError as error:
    print(error)
show(elaunch.launch(make(2), [Config(8)], settings={"run.may_change": ["config.steps"]}))
"""
    run = notebook(launcher, "\n\n" + DEFINITIONS, other, PYTHONHASHSEED=2).finish()
    assert "step 6 of another experiment" in run.output
    assert "run.may_change=[rate]" in run.output
    assert shown(run)[0][2] == 19
    assert [note["step"] for note in run.notes("start")][-1] == 6
    assert not any(note["has_ray"] for note in run.notes("start"))


def test_a_lambda_returns_each_ranks_value_and_leaves_no_files(launcher, tmp_path):
    cell = """
import os, threading, elaunch
values = lambda: threading.Lock() if os.environ["RANK"] == "1" else os.environ["WORLD_SIZE"]
print(elaunch.launch(lambda: values(), settings={"workers.per_node": 3})["results"])
"""
    run = notebook(launcher, cell, TMPDIR=tmp_path).finish()
    assert "{0: '3', 2: '3'}" in run.output
    assert "return value is left out of the results: cannot pickle '_thread.lock'" in run.output
    assert (tmp_path / "runs/lambda").is_dir()
    assert not [*tmp_path.glob("elaunch-call-*")]


def test_a_launch_from_inside_a_rank_is_refused(launcher, tmp_path):
    (tmp_path / "train.py").write_text("import elaunch\nelaunch.launch(print)\n")
    run = launcher.start("train.py").finish(2)
    assert "elaunch.launch was called inside a rank" in run.output
    assert "Traceback" not in run.output


@pytest.mark.slow
def test_each_node_launches_the_same_function_and_gets_its_own_results(launcher):
    settings = {"nodes": {"min": 2, "max": 2, "endpoint": f"127.0.0.1:{free_port()}"}}
    cell = "import os, elaunch\ndef rank(add):\n    return int(os.environ['RANK']) + add\n"
    nodes = []
    for n in range(2):
        own = settings | {"nodes.rank": n, "run.dir": f"run{n}", "checkpoint.url": "store"}
        call = f"print(elaunch.launch(rank, [10], settings={own})['results'])"
        nodes.append(notebook(launcher, cell, call))
    assert [node.finish().output.splitlines()[-1] for node in nodes] == ["{0: 10}", "{1: 11}"]


def train(rate, steps=10, **more):
    pass


def described(function, *args):
    return [name_of(function), *words_of(arguments_of(function, args))]


def test_a_call_is_known_by_its_name_and_all_that_it_is_given():
    assert described(train, 0.1) == ["test_functions.train", "rate=0.1"]
    assert described(functools.partial(train, rate=0.1)) == described(train, 0.1)
    config = argparse.Namespace(model={"layers": [2, 3]}, name="a")
    assert described(train, config)[1:] == ["rate.model.layers=[2, 3]", "rate.name='a'"]

    class Trainer:
        def __init__(self, rate):
            self.rate, self.cycle = rate, self

        def __call__(self):
            pass

    calls = [
        *(described(lambda rate=rate: train(rate)) for rate in (1, 2)),
        described(lambda: train(1)),
        described(lambda: train(2)),
        *(described(Trainer(rate)) for rate in (1, 2)),
        *(described(Trainer(rate).__call__) for rate in (1, 2)),
        *(described(train, torch.full([2], value)) for value in (1, 2)),
        *(described(train, "x" * 100 + end) for end in "ab"),
    ]
    assert len({*map(tuple, calls)}) == len(calls)


def test_the_description_is_the_same_in_every_process():
    script = """
import argparse, collections, enum, pathlib, re, numpy as np
from elaunch.cli.function_identity import arguments_of, words_of
class Plain:
    def __init__(self):
        self.names, self.test = set("abcdefg"), lambda x: x in {"a", "b", "c"}
values = [Plain(), Plain, np.eye(3).T, np.float32(1), enum.Enum("E", "a").a, re.compile("a"), len]
values += [collections.defaultdict(list, a=[{1, "b"}]), pathlib.Path("a"), object(), range(3)]
print(*words_of(arguments_of(lambda *args: None, values)))
"""
    texts = {
        subprocess.check_output([sys.executable, "-c", "\n" * n + script], text=True)
        for n in range(2)
    }
    assert len(texts) == 1
    torch.manual_seed(0)
    one = torch.nn.Linear(2, 2).bfloat16()
    torch.manual_seed(0)
    assert described(train, one) == described(train, torch.nn.Linear(2, 2).bfloat16())


def test_a_warm_start_imports_what_the_function_uses(tmp_path):
    function_call.write(lambda: torch.nn.Linear(1, 1), [], tmp_path)
    target = [*FUNCTION_TARGET, *function_call.modules_in(tmp_path)]
    assert "torch" in LeadingImports().imports(target)


def test_bad_calls_are_refused_with_the_cause():
    lock = threading.Lock()

    def helper():
        return lock

    async def later():
        pass

    for arguments, message in [
        ([lambda: helper()], r"the variable lock, which \S+helper uses, cannot be pickled"),
        ([train, [lock]], "the argument rate cannot be pickled"),
        ([train], "args does not fit the parameters of test_functions.train: missing .* 'rate'"),
        ([train, 0.1], r"not a float; write args=\[value\]"),
        ([train, {"rate": 1}], "functools.partial"),
        ([later], "without async or yield"),
        ([3], "a script's path or a function"),
    ]:
        with pytest.raises(elaunch.UsageError, match=message):
            elaunch.launch(*arguments)
