"""Files that people edit are read with the same text however an editor has encoded them."""

import pytest

from elaunch import UsageError
from elaunch.config import yaml_files
from elaunch.launcher import rendezvous

# Short and non-Latin texts are the ones that a statistical guess would get wrong.
TEXTS = ["a", "é", "ab", "Ã©", "日本", "rate: 0.1 # café Ω 🙂"]
ENCODINGS = [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    monkeypatch.delenv("ELAUNCH_TOKEN", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    rendezvous.cluster_token(create=True)
    return tmp_path / ".elaunch/token"


@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
def test_a_yaml_file_keeps_its_text(tmp_path, mark, encoding):
    for text in ("", *TEXTS):
        (tmp_path / "a.yaml").write_bytes((mark + text).encode(encoding))
        assert yaml_files.read_yaml_text(tmp_path / "a.yaml") == text


@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
def test_a_token_file_keeps_its_text(token_file, monkeypatch, mark, encoding):
    for text in TEXTS:
        token_file.write_bytes((mark + text).encode(encoding))
        with monkeypatch.context() as patch:
            patch.setenv("ELAUNCH_TOKEN", text)
            expected = rendezvous.cluster_token(create=False)
        assert rendezvous.cluster_token(create=False) == expected


@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
def test_a_transcript_keeps_its_text(tmp_path, mark, encoding):
    from elaunch.recipes.librispeech.transcripts import read_transcript

    for name in TEXTS[:-1]:
        (tmp_path / "a.trans.txt").write_bytes(f"{mark}{name} Café\r\n".encode(encoding))
        (line,) = read_transcript(tmp_path / "a.trans.txt")
        assert (line.name, line.text) == (name, "CAFE")


def test_a_legacy_code_page_is_refused_and_not_guessed(token_file):
    token_file.write_bytes("café".encode("cp1252"))
    with pytest.raises(UsageError, match="one line of text"):
        rendezvous.cluster_token(create=False)
    with pytest.raises(UsageError, match="line 1, is not UTF-8"):
        yaml_files.read_yaml_text(token_file)
