"""Healthy ways in which a rank shows no progress. Each takes the seconds that it is to last."""

import os
import pdb
import socket
import subprocess
import sys
import tempfile
import threading
import time

from script import compute_for

_SENDER = """
import socket, sys, time
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    for _ in range(int(sys.argv[2])):
        connection.sendall(bytes(4096)), time.sleep(1)
"""


def in_thread(seconds):
    thread = threading.Thread(target=compute_for, args=[seconds])
    thread.start()
    thread.join()


def in_child(seconds):
    code = f"import script; script.compute_for({seconds})"
    subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), check=True)


def write_slowly(seconds):
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(int(seconds)):
            file.write(bytes(4096))
            time.sleep(1)


def download_slowly(seconds):
    """The shell exits at once, so that the sender is no descendant of the rank."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        words = [sys.executable, "-c", _SENDER, str(server.getsockname()[1]), str(int(seconds))]
        subprocess.run(["sh", "-c", '"$@" &', "sh", *words], check=True)
        with server.accept()[0] as connection:
            while connection.recv(1 << 16):
                pass


def sit_at_a_prompt(seconds):
    reader, writer = os.pipe()
    with open(reader) as keys, open(writer, "wb", buffering=0) as user:
        threading.Timer(seconds, user.write, [b"continue\n"]).start()
        pdb.Pdb(stdin=keys, stdout=sys.stdout, nosigint=True).set_trace()
        return


PAUSES = {
    each.__name__: each
    for each in (compute_for, in_thread, in_child, write_slowly, download_slowly, sit_at_a_prompt)
}
