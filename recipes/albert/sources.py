"""Get the text that `recipe.data` asks for, and check that it has sentence pairs."""

from elaunch import UsageError
from elaunch.recipes.common.text.corpus import Corpus, open_corpus

from .settings import Settings


def prepare_corpus(settings: Settings) -> Corpus:
    size = settings.resolved_size()
    corpus = open_corpus(settings.data, size.vocabulary, settings.cache)
    pairs = corpus.train.pair_count()
    if not pairs:
        raise UsageError(
            "recipe.data: no document of the training text has two sentences, so there is no "
            "order to learn. A blank line ends a document, so remove the blank lines between "
            "the sentences of one document."
        )
    if pairs < size.batch_size:
        raise UsageError(
            f"the training text has {pairs:,} sentence pair(s), too few for a batch of "
            f"{size.batch_size:,}. Add text, or set recipe.batch_size={pairs}."
        )
    return corpus


def introduce(corpus: Corpus) -> str:
    train, held_out = corpus.train.pair_count(), corpus.held_out.pair_count()
    scored = f"{held_out:,} to evaluate on" if held_out else "none held out, so no evaluation"
    return f"{corpus.description}\nsentence pairs: {train:,} to train on, {scored}"
