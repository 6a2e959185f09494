"""Journals whose every second is known, and their pages as trees."""

from xml.etree import ElementTree

from elaunch.journal import jsonl, status
from elaunch.protocol import entries
from elaunch.protocol.entries import AttemptTimes
from elaunch.report.page import document

HOSTILE = '</pre></title><script>alert(1)</script><img src="x">&amp;\x1b[31m\u202e'
AS_SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


class Run:
    """Steps take a second, and an attempt takes two to reach its loop."""

    def __init__(self, folder, hosts=("a", "b"), name="demo"):
        self.folder, self.hosts, self.name = folder, list(hosts), name
        self.now, self.attempt, self.lines = 1_790_000_000.0, -1, []
        self.launch()

    def launch(self, run_id="id", step=0):
        self.lines.append([])
        self.add(entries.Launched(run_id, self.name, "a", 1, 1, {}, "/store", step))

    def add(self, entry):
        self.lines[-1].append(jsonl.JournalRecord(self.now, entry))

    def start(self):
        """Each host has one rank."""
        self.attempt += 1
        self.add(entries.AttemptStarted(self.attempt, len(self.hosts), ""))
        for rank, host in enumerate(self.hosts):
            self.add(entries.RanksStarted(self.attempt, host, {rank: 100 + rank}))
        self.add(entries.PhaseChanged(self.attempt, 0, "starting"))
        self.now += 2
        self.times = None

    def train(self, first, last, metrics=lambda step: {"loss": 1 / step}):
        self.start()
        self.add(entries.PhaseChanged(self.attempt, first, "step"))
        for step in range(first + 1, last + 1):
            self.now += 1
            self.add(entries.StepMetrics(self.attempt, step, metrics(step)))
        self.times = AttemptTimes(2, 1, last - first - 1, 0, last - first, last)
        self.add(entries.Progress(self.attempt, last, None, metrics(last), [], self.times))

    def fail(self, kind="crash", rank=0, summary="it broke", evidence="", after=1, **more):
        self.now += after
        self._worked(after)
        step = self.times and self.times.step
        self.add(entries.Incident(self.attempt, kind, [rank], step, summary, evidence, **more))

    def end(self, state="finished", reason=""):
        if not isinstance(self.lines[-1][-1].entry, entries.Incident):
            self._worked(0)
        self.add(entries.Ended(state, 0, reason))

    def _worked(self, idle):
        if self.times:
            self.add(entries.AttemptTimed(self.attempt, self.times, 2 + self.times.steps + idle))

    def write(self):
        self.folder.mkdir(exist_ok=True)
        for segment in jsonl.segments(self.folder):
            jsonl.path_of(self.folder, segment, "events").unlink()
        for lines in self.lines:
            writer = jsonl.SegmentWriter(self.folder)
            for line in lines:
                writer.append(line)
            writer.close()
        return self.folder

    def html(self, alive=False):
        return document.render(
            self.write(), status.read(self.folder, alive, detailed=True), "runs/demo"
        )

    def page(self, alive=False):
        return Page(self.html(alive))


class Page:
    """The body is well-formed XML, so whatever escaped its quoting fails here or adds a tag."""

    def __init__(self, html):
        self.body = ElementTree.fromstring(html[html.index("<body>") : html.rindex("</html>")])

    def all(self, kind, within=None):
        root = self.body if within is None else self.body.find(f".//*[@id='{within}']")
        return [it for it in root.iter() if set(kind.split()) <= set(it.get("class", "").split())]

    def texts(self, kind, within=None):
        return [words_of(it) for it in self.all(kind, within)]

    def text(self, within):
        return words_of(self.body.find(f".//*[@id='{within}']"))

    def points(self, kind, within):
        """Those of the first such path: shares of the chart's width, and of its height."""
        numbers = self.all(kind, within)[0].get("d").translate(str.maketrans("MZ", "  "))
        shares = [int(it) / 4000 for it in numbers.replace("h0", " ").split()]
        return [(x, 1 - y) for x, y in zip(shares[::2], shares[1::2], strict=True)]


def words_of(element):
    return " ".join(piece.strip() for piece in element.itertext() if piece.strip())


def hostile_run(folder):
    """With markup and escapes in every text that a user or a script can influence."""
    run = Run(folder, hosts=[f"{HOSTILE}{rank}" for rank in range(2)], name=HOSTILE)
    for first in (0, 10, 20):
        run.train(first, first + 12, lambda step: {HOSTILE: step, "loss": 1 / step})
        run.add(entries.PhaseChanged(run.attempt, first, HOSTILE))
        run.add(entries.RankSamples(run.attempt, [1000, 9000], [1.0, 1.0], [0.5, 0.5]))
        run.add(entries.CheckpointStored(run.attempt, first + 10, 1.0, 100, place=HOSTILE))
        run.add(entries.Notice(HOSTILE, warning=True))
        lists = dict.fromkeys(("details", "excerpt", "advice", "causes"), (HOSTILE,))
        texts = dict.fromkeys(("log", "stacks", "rows", "replay"), HOSTILE)
        run.fail(HOSTILE, 1, HOSTILE, f"{HOSTILE}\n{'wide' * 200}", **lists, **texts)
    run.end("failed", HOSTILE)
    return run
