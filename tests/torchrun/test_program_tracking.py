"""What the fork server makes of a program's Pythons: real processes, with the test as the agent."""

import os
import signal
import socket
import subprocess
import sys
import types
import venv

import pytest

from elaunch.config import parsing, settings
from elaunch.forkserver.programs import ProgramServer, ProgramTracker
from elaunch.forkserver.spawning import Spawn
from elaunch.protocol import commands, events
from elaunch.protocol.plan import RankContext, RunConfig
from elaunch.system.channel import Channel, readable
from elaunch.system.status_page import StatusPage
from harness import PATIENCE, ROOT, wait_for

# What `elaunch.init` and an optimizer's step do, without the time that a framework takes to import.
PREAMBLE = """\
import os, signal, sys, time
from elaunch.protocol.events import Stage
from elaunch.worker.program import attaching
def init():
    link = attaching.link_for_api()
    link.page.set_uses_api()
    return link
def step():
    attaching.attach().link.page.count_optimizer_step()
"""


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    """Runs a shell script, in which `py CODE` is a Python that has `init` and `step`."""
    given = settings.Settings()
    given.timeouts.shutdown = 10 * PATIENCE
    timeouts, checkpoints = parsing.timeouts(given), parsing.checkpoint(given, "")
    facts = RunConfig("id", "", 0, None, timeouts, checkpoints, signals=(signal.SIGTERM,))
    place = {"RANK": "0", "WORLD_SIZE": "1"}
    server = ProgramServer(f"{tmp_path_factory.mktemp('s')}/s")
    (tmp_path / "preamble.py").write_text(PREAMBLE)
    function = 'py() { "$PY" -c "from preamble import *; $1"; }\n'

    def run(text, orders=(), path=f"{ROOT}/launcher"):
        env = {"PATH": os.environ["PATH"], "PY": sys.executable, **place}
        env |= server.variables(0, {"PYTHONPATH": path})
        ours, theirs = socket.socketpair()
        agent = Channel(ours, events.RankMessage)
        for order in orders:
            agent.send(order)
        with (tmp_path / "output").open("w") as output:
            shell = subprocess.Popen(
                ["bash", "-c", function + text], cwd=tmp_path, env=env, stdout=output
            )
        request = Spawn(0, RankContext(facts, attempt=0, snapshot=7), place, {})
        program = ProgramTracker(request, shell.pid, StatusPage.new_descriptor(), theirs.detach())

        def is_over():
            program.code = shell.poll()
            while ready := readable(server.sources(), 0.01):
                server.serve(ready, {0: program})
            program.watched_pid()
            return program.is_over()

        wait_for(is_over)
        code = program.conclude(program.code, by_us=False)
        messages = agent.available()
        program.close()
        agent.close()
        return types.SimpleNamespace(
            code=code,
            lines=(tmp_path / "output").read_text().splitlines(),
            raised=[each.summary for each in messages if isinstance(each, events.ExceptionReport)],
            said=" ".join(each.text for each in messages if isinstance(each, events.LogMessage)),
        )

    yield run
    for source in server.sources():
        source.close()


@pytest.fixture
def bare(tmp_path):
    """An environment without elaunch."""
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare/bin/python"


@pytest.mark.parametrize(
    ("text", "code", "raised"),
    [
        ("py 'init(); 1 / 0' | cat", 1, ["ZeroDivisionError: division by zero"]),
        ("py 'init(); sys.exit(3)' | cat", 3, []),
        ("py 'init(); raise SystemExit(3)' || exit", 3, []),
        ("py '1 / 0' || exit 4", 4, ["ZeroDivisionError: division by zero"]),
        ("py '1 / 0'; py pass; exit 4", 4, []),
        ("py 'init(); os.kill(os.getpid(), 9)' || exit", -signal.SIGKILL, []),
        ("py 'os._exit(0)'; exit 255", 255, []),
        ("py pass; exit 137", 137, []),
    ],
)
def test_how_a_rank_ends(run, text, code, raised):
    ended = run(text)
    assert (ended.code, ended.raised) == (code, raised)


@pytest.mark.parametrize(
    "survived",
    [
        "try: sys.exit(3)\nexcept SystemExit: pass",
        "import ctypes; ctypes.pythonapi.PyRun_SimpleString(b'1 / 0')",  # as extensions print one
        "import code; code.InteractiveInterpreter().runsource('1 / 0')",
    ],
)
def test_an_error_that_the_script_survives_is_no_failure(run, tmp_path, survived):
    (tmp_path / "train.py").write_text(f"from preamble import *\ninit()\n{survived}\n")
    ended = run('"$PY" train.py; true')
    assert (ended.code, ended.raised, ended.said) == (0, [], "")


@pytest.mark.parametrize(
    ("end", "told"), [("1 / 0", "raised ZeroDivision"), ("os.kill(os.getpid(), 9)", "was killed")]
)
def test_a_failed_training_that_a_pipe_hides_is_warned_of(run, end, told):
    ended = run(f"py 'step(); {end}' | cat")
    assert ended.code == 0
    assert told in ended.said
    assert "pipefail" in ended.said


@pytest.mark.parametrize(
    "ending", ["init().page.set_stage(Stage.PAUSED)", "step(); os.kill($$, 15); time.sleep(0.5)"]
)
def test_a_stop_waits_for_the_training_and_not_for_a_helper(run, tmp_path, ending):
    helper = "py 'os.write(1, b\"%d\\n\" % os.getpid()); time.sleep(200)' >pid &"
    text = f"""{helper} until [ -s pid ]; do sleep 0.05; done; py "{ending}; print('saved')"; :"""
    try:
        assert run(text).lines == ["saved"]
    finally:
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


def test_the_snapshot_is_kept_for_the_first_python_that_has_a_loop(run):
    show, loop = (
        "link = init(); print(link.rank_context.snapshot)",
        "link.page.set_stage(Stage.AFTER_LOOP)",
    )
    assert run(f"py '{show}'; py '{show}; {loop}'; py '{show}'").lines == ["7", "7", "None"]


def test_what_the_probe_noted_is_kept_as_a_python_becomes_the_rank_and_not_for_the_next(run):
    note = "page = attaching.attach().link.page; page.set_blind(); page.note_lifted_timeout(5)"
    show = "at = init().page.status(); print(at.blind, at.lifted_timeout)"
    assert run(f"py '{note}; {show}'; py '{show}'").lines == ["True 5.0", "False 0.0"]


def test_an_order_that_comes_during_an_evaluation_reaches_the_next_loop(run):
    order = commands.StepOrder(attempt=0, step=5, actions=frozenset({events.Action.SAVE}))
    text = "py 'step()'; py 'signal.alarm(60); print(init().channel.receive().step)'"
    assert run(text, [order]).lines == ["5"]


@pytest.mark.parametrize("flag", ["-E", "-I"])
def test_the_api_works_in_a_python_that_ignores_pythonpath(run, flag):
    imports = f"import sys; sys.path[:0] = '.', '{ROOT}/launcher'; from preamble import init"
    assert run(f'"$PY" {flag} -c "{imports}; print(init().rank_context.run.id)"; true').lines == [
        "id"
    ]


def test_the_ranks_children_get_the_users_environment(run):
    text = """py 'init(); os.system("echo $PYTHONPATH ${ELAUNCH_PROGRAM-unset}")'; true"""
    assert run(text).lines == [f"{ROOT}/launcher unset"]


@pytest.mark.parametrize(("added", "finds_it"), [("", False), (":src", True)])
def test_adding_to_an_empty_pythonpath_adds_the_working_folder(run, bare, added, finds_it):
    text = f"""PYTHONPATH=$PYTHONPATH{added} {bare} -Pc 'import preamble' 2>&1; true"""
    assert ("No module named 'preamble'" not in run(text, path="").lines[-1]) == finds_it


def test_a_python_without_elaunch_is_warned_of_if_it_may_be_the_one_that_trains(run, bare):
    alone, as_a_tool = f"{bare} -c 'print(6 * 7)'", f"{bare} -c pass; py 'step()'"
    ended = run(alone)
    assert ended.lines == ["42"]
    assert f"{bare} cannot import elaunch" in ended.said
    assert not run(as_a_tool).said
    (next(bare.parents[1].glob("lib/*/site-packages")) / "torch").mkdir()
    assert f"{bare} cannot import elaunch" in run(as_a_tool).said
