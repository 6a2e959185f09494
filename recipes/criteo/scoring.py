"""Log loss and AUC of any number of predictions, in 1 MiB."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The bins are evenly spaced in the logit, because click probabilities cluster near zero.
_BINS, _FARTHEST_LOGIT = 1 << 16, 16.0


@dataclass
class ScoreSums:
    """Both fields are sums, so the ranks' sums add up."""

    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros((2, _BINS), np.int64))
    loss: float = 0.0

    def add(self, labels: NDArray[Any], logits: NDArray[Any]) -> None:
        logits = logits.astype(np.float64)
        self.loss += float(np.logaddexp(0, np.where(labels == 1, -logits, logits)).sum())
        # A NaN is binned as logit 0. It still shows in the loss.
        places = np.nan_to_num(logits).clip(-_FARTHEST_LOGIT, _FARTHEST_LOGIT) / _FARTHEST_LOGIT
        bins = np.minimum((places + 1) / 2 * _BINS, _BINS - 1).astype(np.intp)
        np.add.at(self.counts, (labels.astype(np.intp), bins), 1)

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @property
    def log_loss(self) -> float:
        return self.loss / self.rows

    @property
    def auc(self) -> float | None:
        """Rows in the same bin count as ties. None unless both labels occur."""
        others, clicks = self.counts.astype(np.float64)
        if not (pairs := others.sum() * clicks.sum()):
            return None
        return float((clicks * (np.cumsum(others) - others / 2)).sum() / pairs)
