"""One launch: as the only node, as the head of several, or as one that joins a head."""

import contextlib
import os
import tempfile

from elaunch.launcher import follower, head, roles
from elaunch.launcher.context import Display, LauncherContext, LaunchOver, Outcome
from elaunch.launcher.request import Request
from elaunch.protocol.errors import UsageError


def launch(request: Request, display: Display) -> Outcome:
    if request.logs.dir:
        _make_log_dir(request.logs.dir)
    context = LauncherContext(request, display)
    try:
        with contextlib.ExitStack() as holding:
            post, meeting = None, request.meeting
            while meeting and not (post := roles.claim_head(context, meeting, holding)):
                follower.follow(context, meeting)
            ended, led = head.lead(context, post), True
    except LaunchOver as over:
        ended, led = over.ended, False
        display.show(ended)
    except UsageError:
        display.flush(None)
        raise
    return context.finish(ended, led)


def _make_log_dir(folder: str) -> None:
    """Output that is redirected there would otherwise vanish without a word."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder}: {error.strerror}. Choose another --log-dir (logs.dir)"
        ) from None
