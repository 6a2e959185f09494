"""The launcher's part of rewinding a live run: changing the store, as the policy asks."""

import functools
import time
from collections.abc import Callable

from elaunch.checkpoint import fencing
from elaunch.checkpoint.errors import CheckpointError, StorageError
from elaunch.checkpoint.storage import open_folder
from elaunch.journal import rewinds
from elaunch.protocol.entries import Ended, Rewound
from elaunch.protocol.errors import UsageError
from elaunch.protocol.exit_codes import ending
from elaunch.protocol.plan import RunConfig
from elaunch.protocol.steering import RewindStore, StoreRewound

_RETRY_PAUSE = 2.0


def rewind_store(
    run: RunConfig, order: RewindStore, warn: Callable[[str], None]
) -> StoreRewound | Ended:
    """Wait out a store outage, as a save does. If the run cannot go on, return its end."""
    root, claim = open_folder(run.checkpoint.url), (run.generation, order.next_attempt)
    require_claim = functools.partial(fencing.require_newest, root, *claim)
    since: float | None = None
    earlier: list[Rewound | None] = []  # the newest rewind before this one, once that is known
    while True:
        try:
            require_claim()
            fencing.claim_attempt(root, *claim)  # A lost node may still be about to commit.
            rewound = rewinds.latest(root, run.id)
            earlier = earlier or [rewound]
            # A try that failed may have written the record all the same.
            if rewound is None or rewound == earlier[0]:
                if order.rewind.cause == "command":
                    rewinds.check(root, run.id, order.rewind)
                rewound = rewinds.begin(root, run.id, order.rewind)
            rewinds.complete(root, require_claim)
            return StoreRewound(rewound)
        except UsageError as error:
            return StoreRewound(None, str(error))
        except CheckpointError as error:
            if since is None and isinstance(error, StorageError):
                since = time.monotonic()
                warn(f"the rewind is waiting for the store: {error}")
            is_temporary = isinstance(error, StorageError) and since is not None
            if not is_temporary or time.monotonic() - (since or 0) > run.checkpoint.max_outage:
                return ending("failed", f"cannot rewind to step {order.rewind.step}: {error}")
        time.sleep(_RETRY_PAUSE)
