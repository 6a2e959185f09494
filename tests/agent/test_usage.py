"""What counts as a rank's work, measured on real processes."""

import contextlib
import socket
import subprocess
import sys

import pytest

from elaunch.agent.usage import UsageMeter
from elaunch.policy.diagnosis.work import Effort, effort_of
from elaunch.protocol.diagnostics import Usage

PROGRAM = """
import os, socket, sys, threading, time
from elaunch.system.processes import name_this_thread

def compute():
    end = time.thread_time() + 0.2
    while time.thread_time() < end:
        pass

null = os.open(os.devnull, os.O_WRONLY)

def beat():
    os.write(null, b'.'), time.sleep(0.5)

def in_thread(name, work=compute):
    done = threading.Event()
    def run():
        name_this_thread(name), work(), done.set(), threading.Event().wait()
    threading.Thread(target=run, daemon=True).start(), done.wait()

def in_child():
    os.fork() or (compute(), os._exit(0))
    os.wait()

connection = socket.create_connection(("127.0.0.1", int(sys.argv[2])))
connection.send(b"."), connection.recv(1)
exec(sys.argv[1])
connection.send(b"."), connection.recv(1)
"""


@pytest.mark.parametrize(
    ("action", "is_coordinator", "effort"),
    [
        ("compute()", True, Effort.COMPUTING),
        ("in_thread('tokenizer')", True, Effort.COMPUTING),
        ("in_child()", True, Effort.COMPUTING),
        ("open(os.devnull, 'wb').write(bytes(1 << 20))", True, Effort.BULK_IO),
        ("connection.recv(1 << 17, socket.MSG_WAITALL)", False, Effort.BULK_IO),
        ("connection.recv(1 << 17, socket.MSG_WAITALL)", True, Effort.IDLE),
        ("time.sleep(0.1)", False, Effort.IDLE),  # with a few bytes on the connection
        ("beat()", True, Effort.LIGHT),
        ("in_thread('heartbeat', beat)", True, Effort.IDLE),
        ("in_thread('pt_nccl_watchdg')", True, Effort.IDLE),
        ("in_thread('elaunch-probe')", True, Effort.IDLE),
    ],
)
def test_what_counts_as_work(action, is_coordinator, effort):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port, meter = server.getsockname()[1], UsageMeter()
        rank = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", PROGRAM, action, str(port)])
        )
        connection, ports = stack.enter_context(server.accept()[0]), (port,) * is_coordinator
        connection.recv(1)
        assert meter.since_mark(rank.pid, ports) == Usage()
        meter.mark(rank.pid, ports)
        connection.sendall(bytes(1 + (1 << 17) * ("recv" in action)))
        connection.recv(1)
        usage = meter.since_mark(rank.pid, ports)
    # The time that it took depends on the machine's load.
    assert effort_of(Usage(1.0, usage.cpu, usage.io)) is effort
