"""CTC decoding, and error rates checked against jiwer's."""

import random

import jiwer
import pytest

from elaunch.recipes.librispeech.scoring import count_errors
from elaunch.recipes.librispeech.text import BLANK, decode, encode


@pytest.mark.parametrize("seed", range(5))
def test_error_rates_agree_with_jiwer(seed):
    draw = random.Random(seed)

    def sentence(fewest_words):
        words = ["A", "AN", "ANT", "CAN'T", "TAN", "THE", "THEN"]
        return " ".join(draw.choices(words, k=draw.randint(fewest_words, 12)))

    references = [sentence(1) for _ in range(30)]
    hypotheses = ["", *(sentence(0) for _ in range(29))]
    errors = count_errors(zip(references, hypotheses, strict=True))
    assert errors.wer == pytest.approx(jiwer.wer(references, hypotheses))
    assert errors.cer == pytest.approx(jiwer.cer(references, hypotheses))


def test_decoding_merges_repeats_unless_a_blank_parts_them():
    space, a, b = encode(" AB")
    assert decode([space, a, a, b, BLANK, b, b, space, BLANK, space, a, BLANK]) == "ABB A"
