"""The probe sees a script's progress, and the script does not see the probe."""

import textwrap

from harness import Launcher

PRELUDE = """
import time, warnings
from elaunch.worker.link import this_rank
page = this_rank().page

def is_seen(work):
    '''Whether work is noticed after the probe has had time to set its hook.'''
    looks = page.counts().looks
    while page.counts().looks < looks + 3:
        time.sleep(0.01)
    beats = page.counts().beats
    work()
    return page.counts().beats > beats
"""


def run_script(tmp_path, text):
    (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
    with Launcher(tmp_path) as launcher:
        launcher.start("script.py").finish()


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
        assert page.position().stage.name == "STARTING"
        init_device_mesh("cpu", (1,))
        assert page.position().stage.name == "JOINED"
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
        assert not page.position().compiling
        """,
    )
