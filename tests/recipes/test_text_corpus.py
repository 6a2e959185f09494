"""Reading plain text: as people save it, at any size, and to the same tokens everywhere."""

import gzip
import os
import pickle
import re
import subprocess
import sys
import tracemalloc
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elaunch import UsageError
from elaunch.recipes.common.text import corpus as corpora
from elaunch.recipes.common.text import reading
from elaunch.recipes.common.text.files import find_files
from elaunch.recipes.common.text.vocabulary import END, SMALLEST, learn_vocabulary

CLEAN = """\
The café opens at six. "Who is there?" asked H. Müller's cat.
Nobody came, e.g. the cook

A heading

It rained! It stopped. 雨が降った。止んだ。
"""
SAVED_AS = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "BOM": "\ufeff" + CLEAN,
    "joined with a BOM": CLEAN.replace("A heading", "\ufeffA heading"),
    "no last newline": CLEAN.rstrip(),
    "more blank lines": "\n\n" + CLEAN.replace("\n\n", "\n \n\t\n") + "\n\n",
    "other spaces": CLEAN.replace(" ", " \u00a0\t").replace("\n", " \n "),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
}


@pytest.fixture
def read(tmp_path):
    """The corpus of these files, or of one file with this content."""

    def read(content, vocabulary=300):
        folder = tmp_path / f"text-{len(list(tmp_path.iterdir()))}"
        files = content if isinstance(content, dict) else {"one.txt": content}
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        data = folder if content is files else folder / "one.txt"
        return corpora.open_corpus(str(data), vocabulary, str(tmp_path / "cache"))

    return read


def stored(corpus):
    return {file.name: file.read_bytes() for file in corpus.train.folder.iterdir()}


def whole(corpus, text):
    return corpus.vocabulary.decode(text.windows([0], len(text) - 1)[0])


def pairs(corpus, text, longest):
    found = (text.pair(row, longest) for row in range(text.pair_count()))
    return [tuple(map(corpus.vocabulary.decode, pair)) for pair in found]


def test_lines_and_stops_end_sentences_and_blank_lines_end_documents(tmp_path):
    (tmp_path / "text").write_text(CLEAN)
    assert "|".join(reading.sentences(tmp_path / "text")).rstrip("|").split("||") == [
        'The café opens at six.|"Who is there?" asked H.|Müller\'s cat.|Nobody came, e.g. the cook',
        "A heading",
        "It rained!|It stopped.|雨が降った。|止んだ。",
    ]


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_text_as_people_save_it_reads_like_clean_text(read, text):
    assert stored(read(text)) == stored(read(CLEAN))


def test_gzip_reads_like_plain_text_unless_it_is_cut_short(read):
    packed = gzip.compress(CLEAN.encode())
    assert stored(read({"one.txt.gz": packed})) == stored(read(CLEAN))
    with pytest.raises(UsageError, match=r"cannot read .*one\.txt\.gz: Compressed file ended"):
        read({"one.txt.gz": packed[:-20]})


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-be", 1)])
def test_another_encoding_is_named_with_its_file_and_line(read, tmp_path, encoding, line):
    message = rf"b\.txt, line {line} is not UTF-8 .* another encoding.* -t UTF-8"
    with pytest.raises(UsageError, match=message):
        read({"a.txt": CLEAN, "b.txt": "Plain.\nThe café.\n".encode(encoding)})
    assert not [path for path in (tmp_path / "cache/text").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no text in one.txt"), (" \n\n", "no text in"), ({"a.pdf": "%"}, "holds no text file")],
)
def test_data_with_no_text_is_refused(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("train", "held_out", "unused"),
    [
        ("valid.txt", "test.txt", ""),
        ("wiki.train.tokens", "wiki.valid.tokens", "README wiki.test.tokens"),
        ("AA/wiki_00 train/1.txt", "Dev/1.txt", "cover.png"),
        ("contest.txt test-match.txt", "", ""),
        ("test.txt", "", ""),
    ],
)
def test_names_decide_what_is_held_out(tmp_path, train, held_out, unused):
    for name in f"{train} {held_out} {unused} .DS_Store .git/HEAD".split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = vars(find_files(str(tmp_path))).values()
    names = [" ".join(str(file.relative_to(tmp_path)) for file in files) for files in found]
    assert names == [train, held_out, unused]


def test_with_no_such_name_the_end_is_held_out_and_no_pair_crosses_into_it(read):
    corpus = read(" ".join(f"Line {n}." for n in range(400)))
    assert len(corpus.held_out) / len(corpus.train) == pytest.approx(5 / 95, rel=0.02)
    train, held_out = (
        {int(n) for n in re.findall(r"\d+", str(pairs(corpus, text, 50)))}
        for text in (corpus.train, corpus.held_out)
    )
    assert max(train) < min(held_out)
    assert len(train | held_out) >= 399


def test_windows_make_each_token_a_target_once(read):
    corpus = read({"train.txt": "ab cd\n\nef g", "valid.txt": "xyz"}, SMALLEST)
    assert whole(corpus, corpus.held_out) == "xyz[END]"
    assert corpus.train.window_count(4) == 3
    windows = corpus.train.windows([0, 1, 2], 4)
    assert corpus.vocabulary.decode(windows[:, 1:].ravel()) == "ab cd[END] ef g[END]"
    assert (windows[1:, 0] == windows[:-1, -1]).all()
    assert windows[-1, -1] == END
    with pytest.raises(IndexError):
        corpus.train.windows([3], 4)


def test_pairs_take_whole_sentences_of_one_document(read):
    text = "A. B. C. Dddddddd.\n\nAlone.\n\nE. F."
    corpus = read({"train.txt": text, "valid.txt": "G. H."}, SMALLEST)  # a token is a byte
    assert pairs(corpus, corpus.train, 7) == [
        ("A.", "B. C."),
        ("A. B.", "C."),
        ("B. C.", "Dddddd"),
        ("E.", "F."),
    ]
    assert pairs(corpus, corpus.held_out, 7) == [("G.", "H.")]
    assert len(pickle.dumps(corpus.train)) < 1000


def test_the_commonest_pairs_are_merged_first():
    words = "low " * 5 + "lower " * 2 + "newest " * 6 + "widest " * 3
    vocabulary = learn_vocabulary([words], SMALLEST + 5)
    assert vocabulary.pieces[SMALLEST:] == [b"es", b"est", b" l", b" lo", b" low"]
    spelt = [vocabulary.pieces[token] for token in vocabulary.encoder()("lowest")]
    assert spelt == [b" low", b"est"]


def test_tokens_fit_in_16_bits_however_large_the_models_vocabulary():
    words = " ".join(map(chr, range(0x20000, 0x20000 + 70_000)))  # each could be its own piece
    assert len(learn_vocabulary([words] * 2, 128_000)) == 65_536


VOCABULARY = learn_vocabulary(CLEAN.splitlines() * 2, 400)


@given(st.text(CLEAN + "\x7f_\u0301😀[]"))
def test_any_text_can_be_spelt(text):
    assert VOCABULARY.decode(VOCABULARY.encoder()(text)) == " ".join(text.split())


def test_a_file_of_one_long_line_is_read_whole_in_little_memory(read, monkeypatch):
    monkeypatch.setattr(reading, "LONGEST_LINE", 1000)
    monkeypatch.setattr(corpora, "_LEARNING_CHARACTERS", 5000)
    text = ("internationalisation of telecommunications " * 25_000).encode()
    tracemalloc.start()
    try:
        corpus = read({"train.txt": text, "valid.txt": "x"})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(text) / 4
    assert whole(corpus, corpus.train) == text.decode().strip() + "[END]"


def test_racing_ranks_and_other_nodes_make_the_same_sample(tmp_path):
    code = f"import sys, {corpora.__name__} as c; c.open_corpus(None, 400, sys.argv[1])"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, tmp_path / node], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for node, seed in ("a1", "a2", "b3")
    ]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert len(list(tmp_path.glob("*/text/*/vocabulary.bin"))) == 2
    first, second = (corpora.open_corpus(None, 400, str(tmp_path / node)) for node in "ab")
    assert stored(first) == stored(second)
    assert "generated text" in first.description
    assert np.max(first.train.windows([0], len(first.train) - 1)) == 399


def test_edited_text_is_read_again_and_no_longer_fits_the_run(tmp_path):
    def open_with(text):
        (tmp_path / "text").write_text(text)
        return corpora.open_corpus(str(tmp_path / "text"), 300, str(tmp_path / "cache"))

    before, after = open_with("one two one two"), open_with("six ten six ten ten")
    assert whole(after, after.train) == "six ten six ten ten[END]"
    before.require_same(before.identity)
    with pytest.raises(UsageError, match="number of tokens"):
        before.require_same(before.identity | {"tokens": (1, 1)})
    with pytest.raises(UsageError, match="the text has changed"):
        after.require_same(before.identity)


@pytest.mark.parametrize("name", ["validation-00000-of-00002.txt", "valid_0.txt", "test1.txt"])
def test_a_shard_of_a_held_out_split_is_not_trained_on(tmp_path, name):
    for each in ("test-match.txt", name):
        (tmp_path / each).write_text("Some text.")
    files = find_files(str(tmp_path))
    assert (files.train, files.held_out) == ([tmp_path / "test-match.txt"], [tmp_path / name])
