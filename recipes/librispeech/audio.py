"""Read FLAC files, and name the ones that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile
from numpy.typing import NDArray

from elaunch import UsageError

SAMPLE_RATE = 16_000

# What libsndfile reports for a file that was encoded into a pipe, whose header has no length.
_UNKNOWN_LENGTH = 2**63 - 1


def count_samples(path: str) -> int:
    """The length that the file's header gives. Nothing is decoded."""
    with _opened(path) as file:
        return int(file.frames)


def read_audio(path: str) -> NDArray[np.float32]:
    with _opened(path) as file:
        samples: NDArray[np.float32] = file.read(dtype="float32")
        if len(samples) < file.frames:
            raise _corrupt(path, f"it ends after {len(samples)} of {file.frames} samples")
    return samples


@contextmanager
def _opened(path: str) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(path) as file:
            if (file.samplerate, file.channels) != (SAMPLE_RATE, 1):
                raise UsageError(
                    f"{path} has {file.channels} channel(s) at {file.samplerate} Hz. Convert it "
                    f"to mono at {SAMPLE_RATE} Hz: ffmpeg -i IN -ac 1 -ar {SAMPLE_RATE} OUT.flac"
                )
            if file.frames in (0, _UNKNOWN_LENGTH):
                raise _corrupt(path, "its header gives no length")
            yield file
    except soundfile.LibsndfileError as error:
        raise _corrupt(path, error.error_string.removeprefix("Error : ").rstrip(".")) from None


def _corrupt(path: str, reason: str) -> UsageError:
    return UsageError(
        f"{path} cannot be read as FLAC ({reason}). "
        "Replace the file, or remove its line from the transcript beside it."
    )
