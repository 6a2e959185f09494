"""The settings of diagnosis, and a user's own causes, as people type them."""

import pytest

from elaunch.config import cause_files
from elaunch.config.compose import compose
from elaunch.protocol.errors import UsageError

CAUSE = "- name: cable\n  contains: link down\n  fatal: yes\n  advice: Check it.\n"


@pytest.mark.parametrize(
    ("typed", "listed"),
    [
        ("[/a b/*.log, c]", ["/a b/*.log", "c"]),
        ("/logs", ["/logs"]),
        ("['a,b',007]", ["a,b", "007"]),
        ("[]", []),
    ],
)
def test_a_list_needs_no_quotes_and_no_brackets(typed, listed):
    assert compose([f"logs.extra={typed}"], []).settings.logs.extra == listed


@pytest.mark.parametrize("typed", ["2GiB", "2Gi", "2048 MiB", "2147483648", "2.0gib"])
def test_a_size(typed):
    assert compose([f"memory.limit={typed}"], []).parsed.memory.limit == 2 << 30


def test_a_deadline_typed_at_its_default_is_still_the_users():
    config = compose(["timeouts.step=10m"], [])
    assert config.parsed.timeouts.chosen == {"step"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_own_causes_come_first_and_can_turn_a_packaged_one_off(tmp_path, encoding):
    text = f"{CAUSE}- {{name: nccl, contains: [], advice: none}}\n"
    (tmp_path / "causes.yaml").write_text(text, encoding, newline="\r\n")
    causes = cause_files.load(tmp_path / "causes.yaml")
    assert (causes[0].contains, causes[0].fatal) == (("link down",), True)
    assert [cause.contains for cause in causes if cause.name == "nccl"] == [()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CAUSE.replace("contains", "contain"), "Did you mean contains?"),
        (CAUSE.replace("link down", "[error: 7]"), "in quotes"),
        (CAUSE.replace("link down", "''"), "cause 1 is not valid"),
        (CAUSE + "  kind: gpu\n", "kind"),
        (CAUSE.replace("link down", r'"abc\ud800"'), "cause 1 is not valid"),
        (CAUSE * 2, "two causes named cable"),
        ("name: cable\n", "must hold a list"),
        ("- [\n", "not valid YAML"),
    ],
)
def test_a_bad_file_of_causes_is_refused_with_the_reason(tmp_path, text, message):
    (tmp_path / "causes.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        cause_files.load(tmp_path / "causes.yaml")
