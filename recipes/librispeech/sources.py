"""Get the corpus that `recipe.data` asks for: a folder, a download, or synthetic speech."""

from pathlib import Path

from elaunch import UsageError

from .catalog import NAMED_SETS
from .corpus import Corpus, describe, read_corpus
from .download import fetch
from .layout import Splits, find_splits
from .settings import Settings
from .synthetic import synthetic_corpus


def prepare_corpus(settings: Settings) -> Corpus:
    """Every rank calls this. One does the work that is not cached yet while the others wait."""
    cache = settings.cache_folder()
    if settings.data is None:
        splits = find_splits(synthetic_corpus(cache))
    elif named := NAMED_SETS.get(settings.data):
        splits = Splits(
            train=[fetch(named.train, settings.mirror, cache)],
            held_out=[fetch(named.held_out, settings.mirror, cache)],
        )
    else:
        splits = find_splits(Path(settings.data))
    corpus = read_corpus(splits, cache)
    batch_size = settings.resolved_size().batch_size
    if len(corpus.train) < batch_size:
        raise UsageError(
            f"{len(corpus.train)} training utterance(s) cannot fill a batch of {batch_size}. "
            f"Add data, or set recipe.batch_size={len(corpus.train)}."
        )
    return corpus


def introduce(settings: Settings, corpus: Corpus) -> str:
    """What the user should know about the data before reading any figure."""
    lines = []
    if settings.data is None:
        lines += [
            "This is synthetic speech, not LibriSpeech: it only shows that training works.",
            "For real speech (a 459 MB download):",
            "  elaunch +recipe=librispeech recipe.data=mini run.name=librispeech-mini",
        ]
    lines.append(f"training on {describe(corpus.train)}")
    lines += [f"holding out {name}: {describe(rows)}" for name, rows in corpus.held_out.items()]
    if not corpus.held_out:
        lines.append("nothing is held out, since the data has no dev or test split")
    return "\n".join(lines)
