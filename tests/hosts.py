"""Hosts made of namespaces, on a network of their own that has no way out.

Nothing has a global name: each namespace is held by a process that ends when the test does.
"""

import contextlib
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from harness import wait_for

_IS_ROOT = os.geteuid() == 0
_BRIDGE = "ip link set lo up; ip link add name hub type bridge; ip link set hub up"
_FURNISH = 'hostname "$1"; mount --bind "$2" /etc/hosts; mount --bind "$3" "$4"; ip link set lo up'
# Entering a mount namespace resets the working directory.
_ENTER = 'exec nsenter $0 env --chdir="$PWD" "$@"'


class _Namespaces:
    def __init__(self, unshare, setup, *arguments):
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-ec", f"{setup}; echo ready; exec cat", "sh", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        if self._holder.stdout.readline() != "ready\n":
            raise OSError(self._holder.communicate()[1].strip())
        self.pid = self._holder.pid
        self._network = os.readlink(f"/proc/{self.pid}/ns/net")

    def command(self, words):
        """A command that becomes `words` in here, with the same pid, folder and environment."""
        options = f"--target={self.pid} --net --uts --mount"
        options += "" if _IS_ROOT else " --user --preserve-credentials"
        return ["sh", "-c", _ENTER, options, *map(str, words)]

    def run(self, *words, **options):
        """Run a command that must succeed, and return its output."""
        done = subprocess.run(self.command(words), capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
        return done.stdout

    def pids(self):
        """The live processes in here."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if pid != self.pid and os.readlink(f"/proc/{pid}/ns/net") == self._network:
                    found.append(pid)
        return found

    def kill_all(self):
        def none_left():
            pids = self.pids()
            # All are stopped first, so that none sees another die and clears up.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
            return not pids

        wait_for(none_left)

    def close(self):
        self.kill_all()
        self._holder.communicate()


class Host(_Namespaces):
    def __init__(self, network, name, number):
        self.name, self.address = name, f"10.77.0.{number}"
        self.disk = network.folder / name  # from outside; inside it is at `Network.disk`
        self.disk.mkdir()
        hub, port = network.hub, f"port{number}"
        unshare = hub.command(["unshare", "--net", "--uts", "--mount"])
        super().__init__(unshare, _FURNISH, name, network.hosts_file, self.disk, network.disk)
        cable = f"link add {port} up master hub type veth peer name eth0 netns {self.pid}"
        hub.run("ip", *cable.split())
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        self.power_on()

    def power_off(self):
        """No peer gets so much as a closed connection."""
        self.run("ip", "link", "set", "eth0", "down")
        self.kill_all()

    def power_on(self):
        self.run("ip", "link", "set", "eth0", "up")
        # The kernel takes up to a second to tell the bridge.
        wait_for(lambda: "state UP" in self.run("ip", "link", "show", "eth0"))


class Network:
    """Every host resolves every other's name. The test's own process can reach none of them."""

    def __init__(self, folder):
        self.folder = folder / "hosts"
        self.disk = folder / "disk"  # where each host has its own folder
        self.hosts_file = self.folder / "etc.hosts"
        self.hosts, self._names = [], {}

    def __enter__(self):
        unshare = ["unshare", "--net", "--uts", "--mount", *["--map-root-user"] * (not _IS_ROOT)]
        try:
            if not shutil.which("nft"):
                raise OSError("nft is not installed")
            self.hub = _Namespaces(unshare, _BRIDGE)
        except OSError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"cannot make hosts out of namespaces: {error}")
        self.folder.mkdir(parents=True)
        self.disk.mkdir()
        self.hosts_file.touch()
        return self

    def __exit__(self, *_):
        for each in (*self.hosts, self.hub):
            each.close()

    def host(self, name):
        self.hosts.append(host := Host(self, name, len(self.hosts) + 1))
        self.resolve(name, host)
        return host

    def resolve(self, name, host):
        """From now on, `name` is this host everywhere. With None, it no longer resolves."""
        self._names[name] = host
        lines = [f"{it.address} {each}\n" for each, it in self._names.items() if it]
        # In place, because it is mounted; and never empty, because it may be being read.
        with self.hosts_file.open("r+") as file:
            file.write("".join(["127.0.0.1 localhost\n", *lines]))
            file.truncate()

    def partition(self, host, from_=None):
        """Drop all packets between `host` and those others, or all others."""
        for other in from_ or [each for each in self.hosts if each is not host]:
            # On arrival, since a sender would be told of its own rule.
            for receiver, sender in ((host, other), (other, host)):
                hook = "type filter hook input priority 0"
                chain = f"chain input {{ {hook}; ip saddr {sender.address} drop; }}"
                receiver.run("nft", f"table ip cut{host.pid} {{ {chain}; }}")

    def heal(self, host):
        """Undo every `partition(host)`."""
        for each in self.hosts:
            each.run("nft", f"add table ip cut{host.pid}; delete table ip cut{host.pid}")
