"""The simulated hosts are isolated from each other, which the multi-host drills rely on."""

import sys

from harness import wait_for
from hosts import Network

SERVE = "import socket, signal; s = socket.create_server(('', 80)); print('up'); signal.pause()"
CALL = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], 80), timeout=0.3)
    print("open")
except OSError as error:
    print(type(error).__name__)
"""


def call(host, name):
    return host.run(sys.executable, "-S", "-c", CALL, name).strip()


def test_hosts_have_their_own_names_disks_and_networks(launcher):
    with Network(launcher.folder) as net:
        a, b, c = map(net.host, "abc")
        a.run("sh", "-c", "hostname > name", cwd=net.disk)
        assert (a.disk / "name").read_text() == "a\n"
        assert b.run("ls", net.disk) == ""

        server = launcher.run(a.command([sys.executable, "-uc", SERVE]))
        server.until(lambda: "up" in server.output)
        assert a.pids() == [server.process.pid]
        assert call(b, "head") == "gaierror"
        net.resolve("head", a)
        wait_for(lambda: call(b, "head") == "open")

        net.partition(a, from_=[b])
        assert (call(b, "a"), call(c, "a")) == ("TimeoutError", "open")
        net.heal(a)
        assert call(b, "a") == "open"

        a.power_off()
        assert (server.process.wait(), call(b, "a")) == (-9, "TimeoutError")
        a.power_on()
        wait_for(lambda: call(b, "a") == "ConnectionRefusedError")
        left = launcher.run(b.command(["sh", "-c", "echo up; exec sleep 600"]))
        left.until(lambda: left.output)
    assert left.process.wait() == -9
