"""The probe sees a script's progress, and the script does not see the probe."""

import queue
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from elaunch.frameworks import private_apis
from elaunch.system.status_page import StatusPage
from elaunch.worker.probe import ProbeThread
from harness import Launcher

PRELUDE = """
import time, warnings
from elaunch.worker.link import this_rank
page = this_rank().page

def is_seen(work):
    '''Whether work is noticed after the probe has had time to set its hook.'''
    looks = page.counts().polls
    while page.counts().polls < looks + 3:
        time.sleep(0.01)
    beats = page.counts().beats
    work()
    return page.counts().beats > beats
"""


def run_script(tmp_path, text, *settings):
    (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
    with Launcher(tmp_path) as launcher:
        launcher.start(*settings, "script.py").finish()


def test_calls_are_counted_and_neither_compiler_is_disturbed(tmp_path):
    run_script(
        tmp_path,
        """
        import jax, torch
        warnings.simplefilter("error", UserWarning)
        graphs = []
        def backend(graph, _):
            graphs.append(graph)
            return graph.forward

        net, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2)
        net.register_forward_hook(lambda *_: None)
        module = torch.compile(net, backend=backend, fullgraph=True)
        function = torch.compile(lambda x: net(x) + 1, backend=backend, fullgraph=True)
        assert not is_seen(lambda: None)
        for work in [net, module, function] * 2:
            assert is_seen(lambda: work(x))
        assert len(graphs) == 2, graphs

        optimizer = torch.optim.SGD(net.parameters())
        net(x).sum().backward()
        assert is_seen(optimizer.step)
        assert is_seen(torch.compile(optimizer.step, backend="eager"))

        from torch.distributed.device_mesh import init_device_mesh
        try:
            torch.distributed.init_process_group("no such back end")
        except Exception:
            pass
        assert page.status().stage.name == "STARTING"
        init_device_mesh("cpu", (1,))
        assert page.status().stage.name == "JOINED"
        assert is_seen(lambda: torch.distributed.all_reduce(x))

        jitted = jax.jit(lambda x: {"a": (), "b": [x, None]})
        assert is_seen(lambda: jitted(1)) and is_seen(lambda: jitted(1))
        ahead = jitted.lower(1).compile()
        assert is_seen(lambda: ahead(1)) and is_seen(lambda: ahead(1))
        jax.config.update("jax_debug_nans", False)
        assert is_seen(lambda: jitted(1))
        with jax.debug_nans(True):
            for _ in range(2):
                assert is_seen(lambda: jitted(1))
        assert is_seen(lambda: jitted(1))
        assert not page.status().compiling
        """,
    )


@pytest.mark.slow
def test_tracking_sends_disturbs_neither_the_compiler_nor_a_group_written_in_python(tmp_path):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        warnings.simplefilter("error", UserWarning)

        @torch.compile(backend="eager")
        def relay(x):
            y = x + 1
            (dist.irecv(y, 0) if dist.get_rank() else dist.isend(y, 1)).wait()
            return y * 2

        assert relay(torch.ones(1) * dist.get_rank()) == 2

        class Own(dist.ProcessGroup):
            def send(self, *args):
                return super().send(*args)

        try:
            Own(0, 1).send([torch.ones(1)], 0, 0)
        except RuntimeError as error:
            assert "No backend" in str(error), error
        dist.barrier()
        """
    run_script(tmp_path, script, "workers.per_node=2")


class Sensor:
    def __init__(self, failures):
        self.failures = failures

    def poll(self):
        self.failures -= 1
        if self.failures >= 0:
            raise KeyError(f"pg_status {self.failures}")
        return True

    def collectives(self):
        return None, None


@pytest.mark.parametrize(("failures", "warned"), [(1, False), (1000, True)])
def test_a_sensor_that_keeps_failing_is_warned_of_once(monkeypatch, failures, warned):
    warnings, page, answers = [], StatusPage(), queue.SimpleQueue()
    monkeypatch.setattr(private_apis, "_problems", {})
    monkeypatch.setattr(private_apis, "_listeners", [warnings.append])
    monkeypatch.setitem(sys.modules, "framework", SimpleNamespace(__version__="1.0"))
    probe_thread = ProbeThread(SimpleNamespace(rank_context=None, page=page, send=answers.put))
    probe_thread.add("framework", Sensor(failures))
    for _ in range(2):
        question = page.add_question()
        assert answers.get(timeout=60).question == question
    probe_thread.stop()
    assert (len(warnings), page.status().blind) == (warned, warned)
    assert all("KeyError: 'pg_status" in each and "no culprit" in each for each in warnings)


GLOO_SCRIPT = """
import warnings, torch, torch.distributed as dist
from elaunch.frameworks.torch.gloo_recorder import GlooRecorder

recorder = GlooRecorder(torch)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 3))
before = len(recorder.trace(True).entries)
x, gathered = torch.ones(2), torch.zeros(2)
model(x).sum().backward()
with torch.inference_mode():
    dist.broadcast(torch.ones(5), 0)
dist.all_gather([gathered], x, group=dist.new_group([0]))
assert gathered.equal(x)

@torch.compiler.disable(recursive=False)
def barrier():
    dist.barrier()

warnings.filterwarnings("error", message=".*unbox")
torch.compile(lambda x: (barrier(), x + 1), backend="eager")(x)
dist.barrier()
trace = recorder.trace(True)
found = [(r.name, r.group, r.input_sizes, r.retired) for r in trace.entries[before:-1]]
assert found == [
    ("all_reduce", "0", [[9]], True),
    ("broadcast", "0", [[5]], True),
    ("all_gather", "1", [], True),
    ("barrier", "0", [], True),
], found
assert trace.pg_status["0"].last_enqueued_collective == before + 4
"""


@pytest.mark.slow
def test_gloos_collectives_can_be_recorded_without_torchs_recorder():
    subprocess.run([sys.executable, "-c", GLOO_SCRIPT], check=True)
