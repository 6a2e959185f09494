"""Without a framework, the two ranks exchange their numbers over a socket at MASTER_ADDR."""

import os
import socket

from elaunch.doctor import ranks
from elaunch.system.network import wait_for_listener

if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank:
        wait_for_listener(*address)
        peer = socket.create_connection(address)
        peer.sendall(bytes([rank + 1]))
        theirs = peer.recv(1)
    else:
        with socket.create_server(address) as server:
            # The first connection may be only `wait_for_listener`'s test.
            while not (theirs := (peer := server.accept()[0]).recv(1)):
                peer.close()
        peer.sendall(bytes([rank + 1]))
    peer.close()
    ranks.answer(rank, [rank + 1 + theirs[0]], "started and reached each other")
