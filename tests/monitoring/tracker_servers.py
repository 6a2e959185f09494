"""A real MLflow server, a proxy that makes it fail, and readers of what the trackers were sent."""

import contextlib
import gzip
import http.server
import json
import os
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import urllib.parse
import urllib.request
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from harness import free_port, wait_for

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@dataclass
class LoggedRun:
    curves: dict = field(default_factory=lambda: defaultdict(list))  # (step, value), by name
    facts: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    state: object = None
    name: str = ""


class MlflowServer:
    """Reads through the REST API, so that the tests need not import the client."""

    def __init__(self, port):
        self.port, self.uri = port, f"http://127.0.0.1:{port}"

    def call(self, path, **body):
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.uri}/api/2.0/mlflow/{path}", data, headers)
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.load(answer)

    def runs(self, experiment):
        """The experiment's runs, the oldest first."""
        known = self.call("experiments/search", max_results=1000)["experiments"]
        ids = [it["experiment_id"] for it in known if it["name"] == experiment]
        found = self.call("runs/search", experiment_ids=ids).get("runs", []) if ids else []
        return [self._read(run) for run in reversed(found)]

    def _read(self, run):
        info, data = run["info"], run["data"]
        tags, params = (
            {it["key"]: it["value"] for it in data.get(k, [])} for k in ("tags", "params")
        )
        logged = LoggedRun(facts=tags, settings=params, state=info["status"], name=info["run_name"])
        for name in (it["key"] for it in data.get("metrics", [])):
            query = urllib.parse.urlencode({"run_id": info["run_id"], "metric_key": name})
            points = self.call(f"metrics/get-history?max_results=25000&{query}")["metrics"]
            points.sort(key=lambda it: (it["timestamp"], it["step"]))
            logged.curves[name] = [(it["step"], it["value"]) for it in points]
        return logged


@contextlib.contextmanager
def mlflow_server(folder):
    server, log = MlflowServer(free_port()), folder / "server.log"
    command = [Path(sys.executable).with_name("mlflow"), "server", "--workers=1"]
    command += [f"--port={server.port}", "--backend-store-uri=sqlite:///mlflow.db"]
    env = os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with log.open("wb") as file:
        options = {"stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen(command, cwd=folder, env=env, **options)

    def answers():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return server.call("experiments/search", max_results=1)

    try:
        wait_for(answers, log.read_text)
        yield server
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def proxy_to(port):
    """Its `mode` is "up", "down" (it closes each connection) or "hung" (it never answers)."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and proxy.mode != "down":
                if proxy.mode == "up":
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                threading.Thread(target=pump, args=(server, self.request), daemon=True).start()
                pump(self.request, server)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads, proxy.mode, proxy.port = True, "up", proxy.server_address[1]
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def offline_runs(folder):
    """wandb's offline runs under the folder, by id. A resumed run has a file for each process."""
    runs = defaultdict(LoggedRun)
    for path in sorted(folder.rglob("offline-run-*/run-*.wandb"), key=lambda it: it.parent.name):
        logged, axes = runs[path.stem.removeprefix("run-")], {}
        for record in _records(path):
            match record.WhichOneof("record_type"):
                case "run":
                    logged.name = (
                        f"{record.run.entity}/{record.run.project}/{record.run.display_name}"
                    )
                    logged.settings |= _items(record.run.config.update)
                case "metric":
                    axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
                case "history":
                    row = _items(record.history.item)
                    for name, value in row.items():
                        axis = axes.get(name) or axes.get("*")
                        logged.curves[name].append((row.get(axis or "_step"), value))
                case "summary":
                    logged.facts |= _items(record.summary.update)
                case "exit":
                    logged.state = record.exit.exit_code
    return dict(runs)


def _items(items):
    return {it.key or ".".join(it.nested_key): json.loads(it.value_json) for it in items}


def _records(path):
    """The file is a LevelDB log after a header of 7 bytes. wandb has no reader for it in Python."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts, block = path.read_bytes(), 7, b"", 1 << 15
    while at + 7 <= len(data):
        if block - at % block < 7:
            at += block - at % block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


@contextlib.contextmanager
def wandb_stand_in():
    """Answers the few requests of wandb's online mode, for one run. `is_down` makes it fail."""

    def answer(body):
        query, given = body.get("query", ""), body.get("variables") or {}
        project = {"id": "p", "name": "demo", "entity": {"id": "e", "name": "team"}}
        if "RunResumeStatus" in query:
            bucket = {"id": "b", "name": given["name"], "config": "{}", "tags": []}
            bucket |= {"summaryMetrics": server.summary, "wandbConfig": '{"t": 1}'}
            bucket |= {"historyLineCount": len(server.rows), "eventsLineCount": 0}
            bucket |= {"historyTail": json.dumps([json.dumps(it) for it in server.rows[-1:]])}
            bucket |= {"logLineCount": 0, "eventsTail": "[]"}
            return {"data": {"model": project | {"bucket": bucket if server.ids else None}}}
        if "upsertBucket" in query:
            server.ids.add(given["name"])
            bucket = {"id": "b", "name": given["name"], "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}}
        if query:
            return {"data": {"viewer": {"id": "v", "entity": "team"}} if "viewer" in query else {}}
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            server.rows[history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            server.summary = summary["content"][-1]
        server.exit_codes += [body["exitcode"]] if "exitcode" in body else []
        return {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["Content-Length"]))
            data = gzip.decompress(data) if self.headers["Content-Encoding"] == "gzip" else data
            reply = b"" if server.is_down else json.dumps(answer(json.loads(data))).encode()
            self.send_response(200 if reply else 503)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def do_HEAD(self):
            self.send_response(503 if server.is_down else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ids, server.rows, server.exit_codes = set(), [], []
        server.summary, server.is_down = "{}", False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
