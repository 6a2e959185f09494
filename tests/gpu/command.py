"""Run elaunch's tests on one NVIDIA GPU. See docs/gpu-tests.md.

Exit codes: 0 every case passed, 1 some did not, 2 bad usage, 3 there is no GPU and nothing ran.
"""

# Only the standard library: elaunch's dependencies may be yet to be installed.
import argparse
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DID_NOT_RUN = 3


def arguments():
    parser = argparse.ArgumentParser("tests/gpu/run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help="run the cases whose names hold one of these")
    add("--rehearse", action="store_true", help="run on the CPU, which shows nothing about a GPU")
    add("--jobs", type=int, help="cases at a time; by default one for every three cores")
    add("--budget", type=float, help="seconds for everything; by default 510 on a GPU")
    add("--out", type=Path, default=os.environ.get("OUT") or ROOT / "build/gpu-tests")
    return parser.parse_args()


def did_not_run(reason):
    print(f"DID NOT RUN: {reason}. No GPU test has passed. To try the CPU, add --rehearse.")
    sys.exit(DID_NOT_RUN)


def require_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        did_not_run("NVIDIA's driver is not installed")
    if error := driver.cuInit(0):
        did_not_run(f"CUDA finds no GPU to use (cuInit returned {error})")


def environment(scratch):
    paths = [ROOT / "launcher", ROOT / "tests", ROOT / "tests/workloads", ROOT / "benchmarks"]
    programs = [Path(sys.executable).parent]
    if wheels := sorted((ROOT / ".whl").glob("*.whl")):
        site = scratch / "site-packages"  # warm starts know installed modules by this name
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
        options += ["--disable-pip-version-check", "--root-user-action=ignore", "--target", site]
        if subprocess.call([sys.executable, "-m", "pip", "install", *options, *wheels]):
            sys.exit("the wheels in .whl/ do not install; fill it for this Python, or remove it")
        paths.append(site)
        programs.insert(0, site / "bin")

    def before(folders, variable):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))

    return os.environ | {
        "PYTHONPATH": before(paths, "PYTHONPATH"),
        "PATH": before(programs, "PATH"),
        "PYTHONUNBUFFERED": "1",
    }


def main():
    began = time.time()
    if not arguments().rehearse:
        require_gpu()
    with tempfile.TemporaryDirectory(prefix="elaunch-gpu-") as scratch:
        variables = environment(Path(scratch))
        variables |= {"GPU_TESTS_BEGAN": str(began), "GPU_TESTS_FOLDER": f"{scratch}/cases"}
        command = [ROOT / "tests/offline", sys.executable, HERE / "runner.py", *sys.argv[1:]]
        runner = subprocess.Popen(command, env=variables)
        for number in (signal.SIGINT, signal.SIGTERM):  # it packs what it has, and then ends
            signal.signal(number, lambda *_: runner.terminate())
        return runner.wait()


if __name__ == "__main__":
    sys.exit(main())
