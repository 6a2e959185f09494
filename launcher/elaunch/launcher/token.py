"""The secret that the nodes of a job share: ELAUNCH_TOKEN, or else a private file at home."""

import contextlib
import hashlib
import json
import os
import secrets
import tempfile
from pathlib import Path

from elaunch.protocol.errors import UsageError

VARIABLE = "ELAUNCH_TOKEN"
_LONGEST = 4096


def of_cluster(create: bool) -> str:
    """In a form that Ray takes, whatever characters the user chose."""
    secret = os.environ.get(VARIABLE, "").strip() or _from_file(create)
    return hashlib.sha256(os.fsencode(secret)).hexdigest()


def _from_file(create: bool) -> str:
    path = Path(os.path.expanduser("~/.elaunch/token"))
    fix = f"Set {VARIABLE} to the same secret on every node"
    try:
        if create and not path.exists():
            _create(path)
        with path.open("rb") as file:
            data, mode = file.read(_LONGEST + 1), os.fstat(file.fileno()).st_mode
    except FileNotFoundError:
        raise UsageError(f"this node has no token. {fix}, or copy the head's {path}") from None
    except OSError as error:
        raise UsageError(f"cannot keep a token in {path}: {error.strerror}. {fix}") from None
    if mode & 0o077:
        raise UsageError(f"other users can read or change {path}; run: chmod 600 {path}")
    with contextlib.suppress(UnicodeError):
        secret = data.decode(json.detect_encoding(data)).strip()
        if secret and len(data) <= _LONGEST and secret.isprintable():
            return secret
    raise UsageError(f"{path} must hold one line of text, the same on every node")


def _create(path: Path) -> None:
    """Whole or not at all, since other nodes may share this home."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
