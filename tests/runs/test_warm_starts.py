"""A warm rank behaves like a cold one, and imports that are unsafe to fork are not preloaded."""

import os
import signal
import subprocess
import sys

import pytest

from elaunch.forkserver.import_recorder import ImportContext
from harness import WORKLOADS, Launcher

LIBRARY = """
import os, sys
import random, numpy as np
MODE, IMPORTED_BY, FOLDER = os.environ.get("MODE"), os.getpid(), os.getcwd()
UNSEEDED = [random.Random(), np.random.default_rng(), np.random.RandomState()]
UNSEEDED += np.random.default_rng().spawn(2)
UNSEEDED += [random.Random(os.urandom(8)), np.random.default_rng(int.from_bytes(os.urandom(8)))]
SEEDED = [random.Random(1), np.random.default_rng(2**127 + 1), np.random.RandomState(1)]
os.environ["SET_BY_LIBRARY"] = "yes"
print("the library speaks", file=sys.stderr)
with open(os.path.join(os.environ["NOTES"], "../imports"), "a") as file:
    file.write(f"{__name__}\\n")
"""
SCRIPT = """
import os, sys
found_mode = os.environ.get("MODE")
os.environ["MODE"] = "early"
import library
os.environ["MODE"] = "late"
os.environ["COMPUTED"] = os.environ["MASTER_PORT"]
sys.stdout.reconfigure(encoding="utf-8")
import atexit, multiprocessing, random, signal
import numpy as np
import mine
from script import rank_fault, note

def double(x):
    return 2 * x

if __name__ == "__main__":
    os.chdir("site-packages")
    import lazy
    os.chdir("..")
    doubled = []
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            doubled += pool.map(double, [2])
    atexit.register(note, "exit")
    handlers = [repr(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
    same = [found_mode, library.MODE, lazy.MODE, os.environ["SET_BY_LIBRARY"], doubled, handlers]
    same += [sys.argv, sys.path, sorted(os.environ), sorted(signal.pthread_sigmask(0, []))]
    same += [library.FOLDER, lazy.FOLDER, [each.random() for each in library.SEEDED + lazy.SEEDED]]
    draws = [each.random() for each in [random, np.random, *library.UNSEEDED, *lazy.UNSEEDED]]
    warm = [each.IMPORTED_BY != os.getpid() for each in (library, lazy)]
    note("seen", same=same, warm=warm, mine=mine.VALUE, draws=draws)
    while not os.path.exists("end"):
        signal.sigtimedwait([], 0.02)
"""


def prepare(folder, lazy=LIBRARY):
    (folder / "site-packages").mkdir()
    (folder / "notes").mkdir()
    (folder / "site-packages/library.py").write_text(LIBRARY)
    (folder / "site-packages/lazy.py").write_text(lazy)
    (folder / "mine.py").write_text("VALUE = 1")
    (folder / "train.py").write_text(SCRIPT)
    paths = [folder / "site-packages", WORKLOADS, *os.environ.get("PYTHONPATH", "").split(":")]
    return {"PYTHONPATH": ":".join(map(str, filter(None, paths))), "PYTHONDONTWRITEBYTECODE": 1}


def seen(run, attempt):
    run.until(lambda: len(run.notes("seen")) == 2 * (attempt + 1))
    return sorted(run.notes("seen")[-2:], key=lambda note: note["rank"])


def imported(run, name, times):
    run.until(lambda: (run.folder / "imports").read_text().split().count(name) >= times)


def restart(run, attempt):
    """The signal alternates, since three equal failures would end the run."""
    os.kill(seen(run, attempt - 1)[1]["pid"], [signal.SIGUSR1, signal.SIGKILL][attempt % 2])
    return seen(run, attempt)


@pytest.mark.core
def test_a_warm_rank_sees_what_a_cold_one_does_and_a_fix_takes_effect(launcher):
    words = ("workers.per_node=2", "restart.max=9", "train.py", "${local_rank}")
    run = launcher.start(*words, **prepare(launcher.folder))
    cold = seen(run, 0)
    imported(run, "lazy", 3)
    warm = restart(run, 1)
    assert [note["warm"] for note in cold + warm] == [[False, False]] * 2 + [[True, True]] * 2
    assert [note["same"] for note in warm] == [note["same"] for note in cold]
    assert warm[0]["same"][:3] == [None, "early", "late"]
    assert len({draw for note in cold + warm for draw in note["draws"]}) == 4 * 16
    assert "the library speaks" in (run.folder / "run/logs/attempt-1/rank-0.log").read_text()

    (launcher.folder / "mine.py").write_text("VALUE = 22")
    (launcher.folder / "train.py").write_text(SCRIPT.replace('"early"', '"fixed"'))
    fixed = restart(run, 2)[0]
    assert (fixed["mine"], fixed["same"][1]) == (22, "fixed")

    run.named("elaunch.forkserver.template")[0].kill()
    assert restart(run, 3)[0]["warm"] == [False, False]
    (launcher.folder / "end").touch()
    assert "ranks start cold from now on" in run.finish().output
    assert len(run.notes("exit")) == 2


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("import numpy.random, json", "safe"),
        ("import os; os.environ.get('RANK')", "reads RANK"),
        ("import os; os.environ['FLAGS'] += ' more'", "changes FLAGS"),
        ("import random; random.seed(1)", "seeds"),
        ("import numpy; numpy.random.seed(1)", "seeds"),
        ("import numpy; mask = numpy.random.default_rng(); mask.random()", "draws from"),
        ("import numpy; mask = numpy.random.default_rng(1); mask.random()", "safe"),
        ("import os; os.chdir('/')", "changes the working directory"),
        ("log = open('log', 'w')", "keeps it open"),
        ("import mine", "mine.py"),
        ("from . import part; raise ImportError", "PartialImport"),
    ],
)
def test_what_makes_an_import_unsafe(tmp_path, code, outcome):
    package = tmp_path / "site-packages/package"
    package.mkdir(parents=True)
    for file, text in [
        (package / "__init__.py", code),
        (package / "part.py", ""),
        (tmp_path / "mine.py", ""),
    ]:
        file.write_text(text)
    program = (
        "import os, sys; from elaunch.forkserver import preloading, import_recorder\n"
        "path = [os.path.abspath('site-packages'), os.getcwd(), *sys.path]\n"
        "context = import_recorder.ImportContext({'FLAGS': 'mine'}, path)\n"
        "preloading.preload('package', context); sys.exit('safe')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    last = done.stderr.splitlines()[-1]
    assert last == "safe" if outcome == "safe" else outcome in last


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import threading; threading.Timer(99, int).start()", "it starts a thread"),
        ("os.environ.get('COMPUTED')", "it reads COMPUTED"),
    ],
)
def test_an_import_that_cannot_be_shared_is_left_to_the_ranks(tmp_path, code, reason):
    with Launcher(tmp_path) as launcher:
        env = prepare(tmp_path, f"{LIBRARY}\n{code}")
        run = launcher.start("workers.per_node=2", "restart.max=1", "train.py", **env)
        seen(run, 0)
        imported(run, "lazy", 3)
        # It is imported in each rank and its spawned child, and twice in the restarted template.
        imported(run, "library", 6)
        assert restart(run, 1)[0]["warm"] == [True, False]
        assert f"ranks import lazy and all after it themselves: {reason}" in run.output


@pytest.mark.parametrize(
    ("folder", "sources", "arguments", "trusted"),
    [
        ("code", "os.chdir(Path(__file__).parent)", [], True),
        ("data/audio", "os.chdir(ROOT / 'audio')", [], True),
        ("data/audio", "os.chdir(args.root)", ["--root=data/audio/"], True),
        ("outputs/10-15-02", "os.chdir(time.strftime('outputs/%H-%M-%S'))", [], False),
    ],
)
def test_a_working_directory_is_trusted_if_the_next_attempt_has_it_too(
    tmp_path, monkeypatch, folder, sources, arguments, trusted
):
    monkeypatch.chdir(tmp_path)
    context = ImportContext({}, [], folder=str(tmp_path / folder))
    assert bool(context.without_computed(sources, ["code/train.py", *arguments]).folder) == trusted
