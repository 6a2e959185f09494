"""Reading a LibriSpeech tree, clean, untidy or broken."""

import shutil

import numpy as np
import pytest
import soundfile
import torch

from elaunch import UsageError
from elaunch.recipes.librispeech import corpus
from elaunch.recipes.librispeech.batches import load_batch
from elaunch.recipes.librispeech.layout import Splits, find_splits
from elaunch.recipes.librispeech.sizes import SIZES
from elaunch.recipes.librispeech.synthetic import write_speaker
from elaunch.recipes.librispeech.with_torch.loader import training_batches

CLEAN = "7-1-0000 IT'S A CAFE\n7-1-0001 WELL KNOWN\n"


@pytest.fixture
def chapter(tmp_path):
    write_speaker(tmp_path / "train", speaker=7, utterances=2)
    folder = tmp_path / "train/7/1"
    (folder / "7-1.trans.txt").write_text(CLEAN)
    return folder


def read(chapter):
    return corpus.read_split(chapter.parents[1], cache=chapter.parents[2] / "cache")


def make_tree(tree, *splits):
    for split in splits:
        write_speaker(tree / split, speaker=1, utterances=1)


def test_a_split_gives_each_utterance_its_path_text_and_length(chapter):
    paths = [str(chapter / f"7-1-000{n}.flac") for n in range(2)]
    assert read(chapter) == [
        corpus.Utterance(path, text, len(soundfile.read(path)[0]))
        for path, text in zip(paths, ["IT'S A CAFE", "WELL KNOWN"], strict=True)
    ]


UNTIDY = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "bom-on-every-line": b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(True)),
    "utf-16-le": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16-without-bom": CLEAN.encode("utf-16-le"),
    "lower-case": CLEAN.lower().encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "blank-lines": ("\n" + CLEAN.replace("\n", " \n \n")).encode(),
    "no-last-newline": CLEAN.strip().encode(),
    "reordered": "\n".join(reversed(CLEAN.splitlines())).encode(),
    "prose": "7-1-0000 “It\u2019s a café!”\n7-1-0001 Well-known.\n".encode(),
}


@pytest.mark.parametrize("content", UNTIDY.values(), ids=UNTIDY)
def test_an_untidy_transcript_reads_like_a_clean_one(chapter, content):
    expected = read(chapter)
    (chapter / "7-1.trans.txt").write_bytes(content)
    assert read(chapter) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"7-1-0000 A\n\n7-1-0009 B\n", r"7-1.trans.txt, line 3: .* no audio file 7-1-0009.flac"),
        (b"7-1-0000 A\n7-1-0001\n", "line 2: no words follow '7-1-0001'"),
        (b"7-1-0000 A\n7-1-0000 B\n", "line 2: 7-1-0000 is already on line 1"),
        (b"7-1-0000 ROOM 101\n", "line 1: '1' is not in the alphabet"),
        ("7-1-0000 CAFÉ\n".encode("cp1252"), "7-1.trans.txt is not UTF-8"),
        (bytes(64), "7-1.trans.txt is not UTF-8"),
        (b"\n", "7/1 has audio, but .* empty"),
    ],
)
def test_a_bad_transcript_is_named(chapter, content, message):
    (chapter / "7-1.trans.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read(chapter)


def test_audio_without_a_transcript_is_named(chapter):
    (chapter / "7-1.trans.txt").unlink()
    with pytest.raises(UsageError, match=r"7/1 has audio, but .* missing"):
        read(chapter)


def test_hidden_files_and_audio_that_no_line_lists_are_left_out(chapter):
    expected = read(chapter)
    (chapter / "._7-1.trans.txt").write_bytes(b"\0\5\x16\7")
    shutil.copy(chapter / "7-1-0000.flac", chapter / "7-1-0002.flac")
    assert read(chapter) == expected


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>"])
def test_a_file_that_is_no_flac_is_named(chapter, content):
    (chapter / "7-1-0001.flac").write_bytes(content)
    with pytest.raises(UsageError, match=r"7-1-0001\.flac cannot be read as FLAC"):
        read(chapter)


@pytest.mark.parametrize(("rate", "channels"), [(44_100, 1), (16_000, 2)])
def test_audio_in_another_format_is_named(chapter, rate, channels):
    soundfile.write(chapter / "7-1-0001.flac", np.zeros((800, channels)), rate)
    with pytest.raises(UsageError, match=rf"0001\.flac has {channels} channel\(s\) at {rate} Hz"):
        read(chapter)


class SeededRow(int):
    @property
    def seed(self):
        return 100 + self


class OneBatch(list):
    def __init__(self, *rows):
        super().__init__([[SeededRow(row) for row in rows]])
        self.generator = torch.Generator()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_augments_each_row_from_its_own_seed(chapter, workers):
    utterances, masking = read(chapter), SIZES["reference"].masking
    (batch,) = training_batches(utterances, OneBatch(1, 0), masking, workers)
    expected = load_batch(utterances[::-1], masking, seeds=[101, 100])
    assert np.array_equal(batch.features, expected.features)
    assert not np.array_equal(batch.features, load_batch(utterances[::-1]).features)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("rest", [b"", b"\xaa" * 20_000], ids=["truncated", "overwritten"])
def test_a_flac_that_fails_while_decoding_gives_one_clean_message(chapter, rest, workers):
    flac = chapter / "7-1-0001.flac"
    flac.write_bytes(flac.read_bytes()[:20_000] + rest)
    batches = training_batches(read(chapter), OneBatch(0, 1), None, workers)
    with pytest.raises(UsageError) as caught:
        next(batches)
    assert str(caught.value).startswith(f"{flac} cannot be read as FLAC")
    assert "\n" not in str(caught.value)


def test_audio_is_measured_once_and_again_when_the_split_changes(chapter, monkeypatch):
    expected = read(chapter)
    monkeypatch.setattr(corpus, "count_samples", lambda path: 1)
    assert read(chapter) == expected
    write_speaker(chapter.parents[1], speaker=8, utterances=1)
    assert [utterance.samples for utterance in read(chapter)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("given", "train", "held_out"),
    [
        ("LibriSpeech", ["train-a", "train-b"], ["dev-a"]),
        (".", ["train-a", "train-b"], ["dev-a"]),
        ("LibriSpeech/train-b", ["train-b"], ["dev-a"]),
        ("LibriSpeech/dev-a", ["dev-a"], ["test-a"]),
    ],
)
def test_a_tree_its_parent_or_one_split_may_be_given(tmp_path, given, train, held_out):
    tree = tmp_path / "LibriSpeech"
    make_tree(tree, "train-a", "train-b", "dev-a", "test-a")
    expected = Splits([tree / name for name in train], [tree / name for name in held_out])
    assert find_splits(tmp_path / given) == expected


def test_test_splits_are_held_out_when_there_is_no_dev_split(tmp_path):
    make_tree(tmp_path, "train-a", "test-a", "test-b")
    assert find_splits(tmp_path).held_out == [tmp_path / "test-a", tmp_path / "test-b"]


def test_a_tree_without_a_train_split_says_how_to_train_on_what_it_has(tmp_path):
    make_tree(tmp_path, "dev-clean")
    with pytest.raises(UsageError, match=r"no train split.*recipe\.data=.*dev-clean"):
        find_splits(tmp_path)
