"""Whether a node sees the same folder of checkpoints as the head."""

import socket
import time

from elaunch.checkpoint import claims
from elaunch.checkpoint.storage import open_folder
from elaunch.redaction import redact
from elaunch.text import encodable

_PAUSES = (0.5, 1.5, 0)  # a shared file system may take a moment to show a new file


def why_unshared(url: str, generation: int, claim: bytes) -> str | None:
    """`claim` is what the head wrote there as it took its generation. Raises StorageError."""
    host, root = socket.gethostname(), open_folder(url)
    for pause in _PAUSES:
        if claims.read_claim(root, generation) == claim:
            return None
        time.sleep(pause)
    return encodable(
        f"checkpoint.url is not shared: in {redact(url)}, {host} does not see what the head has "
        "just written there. Name a folder that all nodes mount, or a bucket"
    )
