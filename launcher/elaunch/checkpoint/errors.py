"""The errors that saving and loading raise, one for each way that they can fail."""


class CheckpointError(Exception):
    """The base class of all checkpoint errors."""


class NoCheckpoint(CheckpointError, FileNotFoundError):
    """There is no manifest at the URL or in its step folders."""


class DamagedCheckpoint(CheckpointError):
    """A file is missing, truncated or malformed, or fails its checksum."""


class NewerFormat(CheckpointError):
    """A newer elaunch wrote the checkpoint. This is not damage, so a load never skips it."""


class StateMismatch(CheckpointError, ValueError):
    """The stored state does not fit the tree that should receive it."""


class ReplicaMismatch(CheckpointError, ValueError):
    """A leaf that should be the same on every rank differs between ranks."""


class NonFinite(CheckpointError, ArithmeticError):
    """A job's state holds NaN or an infinity, so it is not stored."""


class StorageError(CheckpointError, OSError):
    """The store failed, and retries failed too. The data may be intact."""


class StoreFull(StorageError):
    """The disk is full, or a quota is used up."""


class Superseded(CheckpointError):
    """A newer launcher or attempt has claimed the checkpoint folder."""
