"""Generate a small speech-like corpus in LibriSpeech's layout, to train with no network."""

import io
from pathlib import Path

import numpy as np
import soundfile

from elaunch.recipes.common.cache import make_once

from .audio import SAMPLE_RATE
from .formants import random_voice, speak

# The cache survives upgrades, so change this name whenever the generated audio or text changes.
FOLDER_NAME = "synthetic-1"

SPEAKERS = {"train-synthetic": range(1, 41), "dev-synthetic": range(41, 49)}
UTTERANCES_PER_SPEAKER = {"train-synthetic": 15, "dev-synthetic": 8}

# A sentence takes one word from each list.
_WORD_LISTS = (
    "THE A ONE MY YOUR HIS HER THAT THIS EVERY OUR NO",
    "OLD YOUNG QUICK LAZY BROWN SMALL TALL QUIET BRAVE HAPPY WISE POOR KIND PROUD GREY WILD",
    "FOX DOG KING QUEEN GIRL BOY SAILOR JUDGE HORSE BIRD DOCTOR FARMER CHILD WOLF MAID UNCLE",
    "SAW FOUND TOOK MADE LOST KEPT SOLD FIXED LOVED BOUGHT WANTED HID DREW MOVED GAVE LEFT",
    "SOME TWO SIX FIVE MANY THOSE TEN FEW NINE THREE",
    "BOOKS SHIPS JEWELS APPLES BOXES ROSES MAPS COINS KEYS LAMPS HATS EGGS CUPS PRIZES",
)


def synthetic_corpus(cache: Path) -> Path:
    return make_once(cache / FOLDER_NAME, _generate)


def _generate(tree: Path) -> None:
    print("generating synthetic speech (once; it is kept in the cache)", flush=True)
    for split, speakers in SPEAKERS.items():
        for speaker in speakers:
            write_speaker(tree / split, speaker, UTTERANCES_PER_SPEAKER[split])


def write_speaker(split: Path, speaker: int, utterances: int) -> None:
    """Write one chapter. The speaker's number alone decides the voice and the sentences."""
    random = np.random.default_rng(speaker)
    voice = random_voice(random)
    chapter = split / str(speaker) / "1"
    chapter.mkdir(parents=True)
    lines = []
    for number in range(utterances):
        name = f"{speaker}-1-{number:04}"
        text = " ".join(random.choice(words.split()) for words in _WORD_LISTS)
        # Through memory, because libsndfile would report a full disk only as "System error".
        flac = io.BytesIO()
        soundfile.write(flac, speak(text, voice, random), SAMPLE_RATE, format="FLAC")
        (chapter / f"{name}.flac").write_bytes(flac.getvalue())
        lines.append(f"{name} {text}\n")
    (chapter / f"{speaker}-1.trans.txt").write_text("".join(lines))
