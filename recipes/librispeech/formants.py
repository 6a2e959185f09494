"""A small formant synthesiser that gives each letter one sound.

A buzz at the voice's pitch and a hiss are shaped, frame by frame, by resonances that glide from
one letter to the next. The result resembles speech, but nobody would understand it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .audio import SAMPLE_RATE

_HOP = 160
_WINDOW = 2 * _HOP  # Hann windows that overlap by half add up to one

# The three formants in Hz, the buzz's loudness, and the hiss's centre in Hz and loudness.
_SOUNDS = {
    " ": (500, 1500, 2500, 0.0, 3000, 0.0),
    "A": (750, 1250, 2500, 1.0, 3000, 0.0),
    "E": (530, 1850, 2500, 1.0, 3000, 0.0),
    "I": (290, 2250, 3000, 1.0, 3000, 0.0),
    "O": (540, 860, 2400, 1.0, 3000, 0.0),
    "U": (320, 900, 2250, 1.0, 3000, 0.0),
    "L": (380, 1200, 2900, 0.5, 3000, 0.0),
    "R": (450, 1250, 1650, 0.6, 3000, 0.0),
    "W": (300, 620, 2200, 0.4, 3000, 0.0),
    "Y": (270, 2050, 2700, 0.4, 3500, 0.03),
    "M": (250, 1000, 2100, 0.2, 3000, 0.0),
    "N": (250, 1600, 2700, 0.2, 3000, 0.0),
    "B": (220, 850, 2200, 0.15, 900, 0.15),
    "D": (220, 1700, 2600, 0.15, 3800, 0.15),
    "G": (220, 1950, 2400, 0.15, 1900, 0.15),
    "J": (260, 1800, 2800, 0.25, 2800, 0.3),
    "V": (260, 1100, 2300, 0.25, 6800, 0.08),
    "Z": (260, 1500, 2600, 0.25, 5400, 0.3),
    "C": (350, 1900, 2700, 0.0, 2800, 0.35),
    "F": (350, 1100, 2300, 0.0, 6800, 0.08),
    "H": (500, 1500, 2500, 0.0, 1400, 0.06),
    "K": (350, 1950, 2400, 0.0, 1900, 0.3),
    "P": (350, 850, 2200, 0.0, 700, 0.25),
    "Q": (350, 700, 2200, 0.0, 1200, 0.4),
    "S": (350, 1500, 2600, 0.0, 5600, 0.4),
    "T": (350, 1700, 2600, 0.0, 4000, 0.25),
    "X": (350, 1900, 2500, 0.0, 3300, 0.08),
}


@dataclass(frozen=True)
class Voice:
    pitch: float  # Hz
    formant_scale: float  # higher for a shorter vocal tract
    frames_per_letter: float


def random_voice(random: np.random.Generator) -> Voice:
    return Voice(random.uniform(90, 230), random.uniform(0.9, 1.15), random.uniform(7.5, 10))


def speak(text: str, voice: Voice, random: np.random.Generator) -> NDArray[np.float64]:
    """A waveform for `text`, which holds capital letters and spaces."""
    tracks = _articulate(f" {text} ", voice, random)
    *formants, buzz_level, hiss_centre, hiss_level = tracks[:, :, None]
    hertz = np.fft.rfftfreq(_WINDOW, 1 / SAMPLE_RATE) / voice.formant_scale
    resonances = sum(
        1 / n / (1 + ((hertz - formant) / (50 + 30 * n)) ** 2)
        for n, formant in enumerate(formants, start=1)
    )
    friction = 1 / (1 + ((hertz - hiss_centre) / (200 + 0.1 * hiss_centre)) ** 4)

    samples = (tracks.shape[1] + 1) * _HOP
    seconds = np.arange(samples) / SAMPLE_RATE
    intonation = 1 + 0.1 * np.sin(random.uniform(2, 6) * seconds + random.uniform(0, 2 * np.pi))
    pulses = np.diff(np.floor(np.cumsum(voice.pitch * intonation) / SAMPLE_RATE), prepend=0)
    buzz = _spectra(pulses) * buzz_level * resonances
    hiss = _spectra(random.normal(0, 0.05, samples)) * hiss_level * friction

    frames = np.fft.irfft(buzz + hiss)
    waveform = np.pad(frames[:, :_HOP].ravel(), (0, _HOP))
    waveform[_HOP:] += frames[:, _HOP:].ravel()
    waveform *= random.uniform(0.3, 0.8) / np.abs(waveform).max()
    room_noise = random.normal(0, random.uniform(0.001, 0.006), samples)
    return np.asarray(waveform + room_noise)


def _articulate(text: str, voice: Voice, random: np.random.Generator) -> NDArray[np.float64]:
    """The six numbers of a sound for each frame, in the shape (6, frames)."""
    sounds = np.array([_SOUNDS[letter] for letter in text]) * random.normal(1, 0.03, (len(text), 6))
    durations = voice.frames_per_letter * random.uniform(0.8, 1.25, len(text))
    starts = np.cumsum(durations) - durations
    # A sound holds for the middle of its letter, and glides to the next one in between.
    holds = (starts[:, None] + durations[:, None] * [0.2, 0.8]).ravel()
    frames = np.arange(durations.sum())
    return np.array([np.interp(frames, holds, track.repeat(2)) for track in sounds.T])


def _spectra(signal: NDArray[np.float64]) -> NDArray[np.complex128]:
    return np.fft.rfft(sliding_window_view(signal, _WINDOW)[::_HOP] * np.hanning(_WINDOW + 1)[:-1])
