"""Measures the peak anonymous memory and the time of each export and import."""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import elaunch


def measure(label: str, *words: str | Path) -> None:
    """Mapped files are left out, because the kernel can drop their pages at any time."""
    start, peak = time.monotonic(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "elaunch", "checkpoint", *words], stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.002)
    if process.returncode:
        sys.exit(f"{label} failed")
    print(f"{label:30} {peak >> 20:5} MiB {time.monotonic() - start:5.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=32)
    parser.add_argument("--mib", type=int, default=64, help="the size of each tensor")
    arguments = parser.parse_args()
    shape = (arguments.mib * 128, 4096)
    tree = {f"w{n}": torch.randn(shape, dtype=torch.bfloat16) for n in range(arguments.tensors)}
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs, again = (Path(folder, name) for name in ("ours", "theirs", "again"))
        elaunch.save(tree, ours)
        for kind in ("safetensors", "sharded-safetensors", "dcp", "orbax", "torch.save", "legacy"):
            theirs.mkdir()
            if kind in ("torch.save", "legacy"):
                torch.save(tree, theirs / "file", _use_new_zipfile_serialization=kind != "legacy")
            else:
                shards = ["--shard-size=500MB"] if kind == "sharded-safetensors" else []
                measure(f"export {kind}", "export", ours, theirs, f"--format={kind}", *shards)
            measure(f"import {kind}", "import", theirs, again)
            shutil.rmtree(theirs)
            shutil.rmtree(again)


if __name__ == "__main__":
    main()
