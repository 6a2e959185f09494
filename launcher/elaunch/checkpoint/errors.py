"""One named error for each way that saving or loading can go wrong."""


class CheckpointError(Exception):
    """The base of every error below."""


class NoCheckpoint(CheckpointError, FileNotFoundError):
    """There is no manifest at the URL or in its step folders."""


class DamagedCheckpoint(CheckpointError):
    """A file is missing, cut short, malformed or fails its checksum."""


class NewerFormat(CheckpointError):
    """A later elaunch wrote the checkpoint. That is not damage, so it is never passed over."""


class StateMismatch(CheckpointError, ValueError):
    """The stored state does not fit the tree that should receive it."""


class ReplicaMismatch(CheckpointError, ValueError):
    """A leaf that every rank should hold alike differs between ranks."""


class NonFinite(CheckpointError, ArithmeticError):
    """A job's state has turned NaN or infinite, so it is not stored."""


class StorageError(CheckpointError, OSError):
    """The store failed, and went on failing when retried. The data may be fine."""


class Superseded(CheckpointError):
    """A newer launcher or attempt has claimed the checkpoint folder."""
