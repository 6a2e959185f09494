"""Headless Chromium, driven over its DevTools pipe."""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import signal

import pytest

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
]


class Browser:
    def __init__(self, commands, answers):
        self._commands, self._answers, self._unread = commands, answers, b""
        self._numbers, self._session, self.events = itertools.count(1), {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._commands.write(json.dumps(message).encode() + b"\0")
        while (answer := self._next()).get("id") != number:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _next(self):
        while b"\0" not in self._unread:
            more = self._answers.read(1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        data, _, self._unread = self._unread.partition(b"\0")
        self.events.append(message := json.loads(data))
        return message

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.heard("Page.loadEventFired"):
            self._next()

    def view(self, width, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def ask(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")


@contextlib.contextmanager
def started(profile):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    words = [program, *FLAGS, f"--user-data-dir={profile}"]
    if os.geteuid() == 0:
        words.append("--no-sandbox")  # it refuses to start as root otherwise
    (their_input, commands), (answers, their_output) = os.pipe(), os.pipe()
    # It reads descriptor 3 and writes 4. Copies above those cannot be overwritten on the way.
    theirs = [fcntl.fcntl(it, fcntl.F_DUPFD_CLOEXEC, 5) for it in (their_input, their_output)]
    moves = [(os.POSIX_SPAWN_DUP2, it, place) for place, it in enumerate(theirs, start=3)]
    pid = os.posix_spawn(program, words, os.environ, file_actions=moves, setsid=True)
    for descriptor in (their_input, their_output, *theirs):
        os.close(descriptor)
    try:
        with open(commands, "wb", buffering=0) as sent, open(answers, "rb", buffering=0) as heard:
            yield Browser(sent, heard)
    finally:
        os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
