"""One launch: as the only node, as the head of several, or as one that joins a head."""

import contextlib
import os
import tempfile

from elaunch.errors import UsageError
from elaunch.launcher import head, member, roles
from elaunch.launcher.request import Request
from elaunch.launcher.session import Display, Outcome, Over, Session


def launch(request: Request, display: Display) -> Outcome:
    if request.logs.dir:
        _make_log_dir(request.logs.dir)
    session = Session(request, display)
    try:
        with contextlib.ExitStack() as holding:
            post = roles.claim_head(session, request.meeting, holding) if request.meeting else None
            if request.meeting and not post:
                member.take_part(session, request.meeting)
            ended = head.lead(session, post)
    except Over as over:
        ended = over.ended
        display.show(ended)
    except UsageError:
        display.flush(None)
        raise
    return session.finish(ended)


def _make_log_dir(folder: str) -> None:
    """Output that is redirected there would otherwise vanish without a word."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder}: {error.strerror}. Choose another --log-dir (logs.dir)"
        ) from None
