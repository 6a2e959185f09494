"""Secrets in URLs and in the environment."""

import pytest

from elaunch import entries, journal
from elaunch.redaction import quote, redact


def test_credentials_in_urls_are_hidden():
    text = "s3://KEY:se/cret@bucket/a and https://host:80/b?sig=secret, but not me@host"
    assert redact("https://TOKEN@h/x sftp://u:p@ss@h") == "https://***@h/x sftp://***@h"
    assert redact(text) == "s3://***@bucket/a and https://host:80/b?*** but not me@host"


@pytest.mark.parametrize(
    ("name", "value", "hidden"),
    [
        ("HF_TOKEN", "hf_abcdefgh", True),
        ("PGPASSWORD", "correcthorse", True),
        ("WANDB_API_KEY", "0f3a9c0f3a9c", True),
        ("AWS_SECRET_ACCESS_KEY", "/wJalrXUtnFEMI/K7MDENG", True),
        ("SLACK_WEBHOOK_URL", "https://hooks.example/T0/B0/xyz", True),
        ("TOKENIZERS_CACHE", "somewhere-else", False),
        ("SORT_KEY", "timestamp", False),
        ("TOKEN_FILE", "secrets/token.txt", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/passwd", False),
        ("USE_TOKEN", "true", False),
    ],
)
def test_a_variable_is_secret_by_its_name(monkeypatch, name, value, hidden):
    monkeypatch.setenv(name, value)
    assert redact(f"<{value}>") == f"<{'***' if hidden else value}>"


def test_no_part_of_a_secret_gets_through_a_cut_a_line_break_or_an_entrys_fields(monkeypatch):
    monkeypatch.setenv("SIGNING_KEY", "MIIEvQIBADANBg\nkqhkiG9w0BAQEF")
    assert quote("key: kqhkiG9w0BAQEF and more", 12) == "key: *** an…"
    told = "MIIEvQIBADANBg"
    incident = entries.Incident(0, "crash", [], 1, told, told, told, (told,), (told,), (told,))
    for entry in (entries.Suspected(incident), entries.Measured(0, 1, {told: 1.0})):
        assert b"MIIE" not in journal.encode(journal.line_of(entry))
