"""Letting a rank connect only once the first rank listens.

torch's and JAX's clients back off for up to a second when they are refused, and warm ranks all
arrive within a millisecond.
"""

import socket
import time

_PATIENCE = 3.0  # past this, a back-off adds little
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02


def wait_for_listener(host: str, port: int) -> None:
    deadline, pause = time.monotonic() + _PATIENCE, _FIRST_PAUSE
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), _PATIENCE).close()
            return
        except ConnectionRefusedError:
            time.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_PAUSE)
        except (OSError, OverflowError, UnicodeError):
            return  # the framework says what is wrong
