"""`status` and `report` on the journal of a very long, very unlucky run. Usage: reports.py [DIR]

The run has a million steps, a thousand incidents and 1,024 ranks. Every step's metrics are in the
journal, which a real launch would have thinned. With DIR the journal is kept there, and used again.
"""

import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sizes import sized

from elaunch.journal import jsonl
from elaunch.protocol import entries
from elaunch.protocol.text import format_size

ELAUNCH = Path(sys.executable).with_name("elaunch")
STEPS, RANKS, INCIDENTS = sized((1_000_000, 1024, 1000), tiny=(1000, 16, 3))
RANKS_PER_HOST, STEP_SECONDS, SAMPLES = 8, 1.0, 1500
STORE_EVERY, EVALUATE_EVERY = 500, 5000
FAULTY_HOST, SLOW_RANK, LEAKING_RANK = 17, 613, 200

# Its share of the incidents, its kind, what the culprit did, the seconds to detect it, and advice.
FAULTS = [
    (30, "device", "raised RuntimeError: uncorrectable ECC error", 2, "The GPU itself is failing."),
    (10, "hang", "hung in load_batch (data.py:88) for 10m", 600, "See the culprit's stack."),
    (25, "crash", "was killed by SIGSEGV", 1, "Look for a fault in a native library."),
    (15, "oom", "raised OutOfMemoryError: CUDA out of memory", 1, "Try a smaller batch."),
    (5, "non-finite", "has values that are not finite", 1, "Try a lower rate, or clipping."),
    (15, "node-lost", "was lost with its node", 30, "See that host's kernel log."),
]
CAUSES = {"device": ("device-hardware",), "oom": ("device-out-of-memory",)}


class SyntheticRun:
    """Writes a made-up run's journal, with a clock of its own."""

    def __init__(self, folder: Path, steps: int, ranks: int) -> None:
        (folder / jsonl.FOLDER).mkdir(parents=True)
        parts: tuple[jsonl.Part, ...] = ("events", "history", "progress")
        self.files = {part: jsonl.path_of(folder, 1, part).open("wb") for part in parts}
        for file in self.files.values():
            file.write(jsonl.HEADER)
        self.steps, self.ranks = steps, ranks
        self.now, self.random = 1_790_000_000.0, random.Random(0)

    def add(self, entry: entries.Entry, part: jsonl.Part = "events") -> None:
        self.files[part].write(jsonl.encode(jsonl.JournalRecord(round(self.now, 3), entry)))

    def run(self, incidents: int) -> None:
        url = "s3://models/conformer"
        self.add(entries.Launched("0123456789ab", "conformer", host_of(0), 1, 1, {}, url, 0))
        start = 0
        for attempt, end in enumerate(sorted(self.random.sample(range(self.steps), incidents))):
            start = self.fail(attempt, self.attempt(attempt, start, end))
        times = self.attempt(incidents, start, self.steps)
        self.add(entries.AttemptTimed(incidents, times, lasted(times)))
        groups = [entries.RankGroup(list(range(self.ranks)), self.steps, "finishing")]
        last = entries.Progress(incidents, self.steps, self.steps, {"loss": 0.9}, groups, times)
        self.add(last, "progress")
        self.add(entries.Ended("finished", 0, f"at step {self.steps}"))
        for file in self.files.values():
            file.close()

    def attempt(self, number: int, start: int, end: int) -> entries.AttemptTimes:
        self.add(entries.AttemptStarted(number, self.ranks, "the launch"))
        for first in range(0, self.ranks, RANKS_PER_HOST):
            ranks = range(first, min(first + RANKS_PER_HOST, self.ranks))
            self.add(entries.RanksStarted(number, host_of(first), {r: 4000 + r for r in ranks}))
        before = 0.0
        for phase, seconds in (("starting", 4), ("rendezvous", 6), ("setup", 8), ("restore", 5)):
            self.phase(number, start, phase, seconds)
            before += seconds
        if number:
            self.add(entries.Resumed(number, start, entries.FROM_MEMORY, 0, before))
        self.phase(number, start, "step", 0)
        began = self.now
        for step in range(start + 1, end + 1):
            self.step(number, step, step - start)
        rest = max(0.0, self.now - began - STEP_SECONDS)
        return entries.AttemptTimes(
            before, min(self.now - began, STEP_SECONDS), rest, 0, end - start, end
        )

    def phase(self, attempt: int, step: int, phase: str, seconds: float) -> None:
        self.add(entries.PhaseChanged(attempt, step, phase), "history")
        self.now += seconds

    def step(self, attempt: int, step: int, age: int) -> None:
        self.now += STEP_SECONDS
        noise, done = self.random.gauss(0, 0.03), step / self.steps
        spike = 4 if self.random.random() < 1e-5 else 1
        metrics: dict[str, float | None] = {
            "loss": (0.7 + 6 / (1 + 400 * done) ** 0.55) * (1 + noise) * spike,
            "gradient_norm": abs(1 + 5 * noise) * spike**3,
            "learning_rate": 1e-3 * min(50 * done, 0.5 + math.cos(math.pi * done) / 2),
        }
        if step % EVALUATE_EVERY == 0:
            self.phase(attempt, step, "eval", 90)
            self.phase(attempt, step, "step", 0)
            metrics["word_error_rate"] = 0.04 + 0.9 / (1 + 60 * done) + noise / 10
        self.add(entries.StepMetrics(attempt, step, metrics), "history")
        if step % STORE_EVERY == 0:
            self.add(
                entries.CheckpointStored(attempt, step, self.random.uniform(18, 24), 52 << 30, 0.4)
            )
        if step % max(1, self.steps // SAMPLES) == 0:
            self.sample(attempt, age)

    def sample(self, attempt: int, age: int) -> None:
        draw, ranks = self.random.random, range(self.ranks)
        usual = STEP_SECONDS * (1 + 0.05 * draw())
        memory = [
            9000 + r % 7 * 40 + int(300 * draw()) + age * 2 * (r == LEAKING_RANK) for r in ranks
        ]
        seconds = [round(usual + 0.02 * draw(), 4) for _ in ranks]
        waiting = [round((0.02 if r == SLOW_RANK else 0.25) + 0.05 * draw(), 3) for r in ranks]
        self.add(entries.RankSamples(attempt, [*memory], [*seconds], [*waiting]), "history")

    def fail(self, attempt: int, times: entries.AttemptTimes) -> int:
        """Returns the step from which the run goes on."""
        [(_, kind, action, seconds, advice)] = self.random.choices(FAULTS, [it[0] for it in FAULTS])
        faulty = FAULTY_HOST * RANKS_PER_HOST if kind == "device" else None
        rank = (faulty or self.random.randrange(self.ranks)) % self.ranks
        self.now += seconds
        if kind == "non-finite":
            self.add(entries.StepMetrics(attempt, times.step, {"loss": None}), "history")
        self.add(entries.AttemptTimed(attempt, times, lasted(times) + seconds))
        evidence = self.evidence(rank)
        incident = entries.Incident(
            *(
                attempt,
                kind,
                [rank],
                times.step,
                f"rank {rank} on {host_of(rank)} {action}",
                evidence,
            ),
            log=f"/runs/conformer/logs/attempt-{attempt}/rank-{rank}.log",
            details=("the other ranks are waiting for it in all_reduce #9631",),
            excerpt=tuple(evidence.splitlines()[:10]),
            advice=(advice,),
            causes=CAUSES.get(kind, ()),
            stacks=entries.stacks_file(attempt),
        )
        self.add(incident)
        self.add(entries.Restarting(1, 10, 0.0))
        lost = times.step % STORE_EVERY if kind == "node-lost" else self.random.randrange(20)
        return times.step - min(lost, times.steps)

    def evidence(self, culprit: int) -> str:
        """About 30 kB of stacks and log lines."""
        path = "/opt/venv/lib/python3.11/site-packages/torch/nn/modules/module.py"
        stacks = [
            f"rank {(culprit + place) % self.ranks}'s stack:\n"
            + "\n".join(f"  _call_impl ({path}:{self.random.randrange(2000)})" for _ in range(36))
            for place in range(8)
        ]
        lines = [f"retrying read of <shard-{number:04d}.tar> & waiting" for number in range(100)]
        return "\n\n".join([*stacks, f"rank {culprit}'s last lines:\n" + "\n".join(lines)])


def host_of(rank: int) -> str:
    return f"gpu-{rank // RANKS_PER_HOST:03d}"


def lasted(times: entries.AttemptTimes) -> float:
    return times.before + times.first + times.rest


def seconds_of(*words: object, rounds: int) -> str:
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        subprocess.run([ELAUNCH, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - began)
    return f"median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s of {rounds}"


def main(folder: Path) -> None:
    if not jsonl.segments(folder):
        SyntheticRun(folder, STEPS, RANKS).run(INCIDENTS)
    for file in sorted((folder / jsonl.FOLDER).glob("*.jsonl")):
        print(f"{file.name}: {format_size(file.stat().st_size)}")
    print(f"status: {seconds_of('status', folder, rounds=sized(5, tiny=1))}", flush=True)
    print(f"report: {seconds_of('report', folder, rounds=sized(3, tiny=1))}")
    print(f"page: {(folder / 'report.html').stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
