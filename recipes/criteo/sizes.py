"""The model sizes, each with the training settings that suit it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    table_rows: int
    bottom: tuple[int, ...]  # the widths of the MLP that reads the integers
    top: tuple[int, ...]  # the widths of the MLP that predicts, without its output layer
    batch_size: int
    learning_rate: float
    warmup_steps: int
    table_learning_rate: float

    @property
    def width(self) -> int:
        """The width of a table row. It equals that of the bottom MLP's output, for dot products."""
        return self.bottom[-1]


SIZES = {
    "tiny": Size(
        table_rows=65_536,
        bottom=(64, 16),
        top=(128, 64),
        batch_size=512,
        learning_rate=3e-3,
        warmup_steps=50,
        table_learning_rate=0.02,
    ),
    # The table and the MLPs of DLRM-small.
    "reference": Size(
        table_rows=4_194_304,
        bottom=(512, 256, 128),
        top=(1024, 1024, 512, 256),
        batch_size=32_768,
        learning_rate=1e-3,
        warmup_steps=1000,
        table_learning_rate=0.01,
    ),
}
