"""A Conformer encoder (Gulati et al., 2020) with a CTC head.

An utterance's output depends neither on its padding nor on the rest of its batch. That is why
the convolution module has a LayerNorm where the paper has a BatchNorm: there are no statistics
for padding to distort or for ranks to disagree on.
"""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from elaunch.recipes.common.torch_ranks import has_bf16

from ..batches import Batch
from ..features import MEL_BINS
from ..sizes import Size
from ..text import BLANK, LABEL_COUNT


class Conformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.subsampling = Subsampling(size)
        self.dropout = nn.Dropout(size.dropout)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.head = nn.Linear(size.width, LABEL_COUNT)

    def forward(self, features: Tensor, frame_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of shape (rows, frames / 4, labels), and how many of each row's are real."""
        x, counts = self.subsampling(features, frame_counts)
        x = self.dropout(x + sinusoids(x.shape[1], x.shape[2], x.device))
        real = real_frames(counts, x.shape[1])
        for block in self.blocks:
            x = block(x, real)
        return self.head(x), counts


class Subsampling(nn.Module):
    """Two strided convolutions that leave one frame in four: every 40 ms, enough for letters."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        channels = size.subsampling_channels
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs, channels, kernel_size=3, stride=2, padding=1)
            for inputs in (1, channels)
        )
        self.projection = nn.Linear(channels * MEL_BINS // 4, size.width)
        self.norm = nn.LayerNorm(size.width)

    def forward(self, features: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        x = features.unsqueeze(1)
        for convolution in self.convolutions:
            x = F.relu(convolution(x * real_frames(counts, x.shape[2])[:, None, :, None]))
            counts = (counts + 1) // 2
        return self.norm(self.projection(x.transpose(1, 2).flatten(2))), counts


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.first_feed_forward = feed_forward(size)
        self.attention = SelfAttention(size)
        self.convolution = Convolution(size)
        self.second_feed_forward = feed_forward(size)
        self.dropout = nn.Dropout(size.dropout)
        self.norm = nn.LayerNorm(size.width)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        x = x + self.dropout(self.first_feed_forward(x)) / 2
        x = x + self.dropout(self.attention(x, real))
        x = x + self.dropout(self.convolution(x, real))
        x = x + self.dropout(self.second_feed_forward(x)) / 2
        return cast(Tensor, self.norm(x))


class SelfAttention(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.norm = nn.LayerNorm(size.width)
        self.query_key_value = nn.Linear(size.width, 3 * size.width)
        self.output = nn.Linear(size.width, size.width)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        projected = self.query_key_value(self.norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each (rows, heads, frames, depth)
        x = F.scaled_dot_product_attention(query, key, value, attn_mask=real[:, None, None, :])
        return cast(Tensor, self.output(x.transpose(1, 2).flatten(2)))


class Convolution(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.width
        self.gate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.depthwise = nn.Conv1d(width, width, size.kernel, padding="same", groups=width)
        self.output = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        x = self.gate(x) * real[:, :, None]
        return cast(Tensor, self.output(self.depthwise(x.transpose(1, 2)).transpose(1, 2)))


def feed_forward(size: Size) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(size.width),
        nn.Linear(size.width, 4 * size.width),
        nn.SiLU(),
        nn.Linear(4 * size.width, size.width),
    )


def real_frames(counts: Tensor, frames: int) -> Tensor:
    """A mask of shape (rows, frames) that is false on padding."""
    return torch.arange(frames, device=counts.device) < counts[:, None]


def sinusoids(frames: int, width: int, device: torch.device) -> Tensor:
    rates = torch.exp(torch.arange(0, width, 2, device=device) * (-math.log(10_000) / width))
    angles = torch.arange(frames, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def predict(model: nn.Module, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each frame's log-probabilities in float32, and each row's count of real frames."""
    features = torch.from_numpy(batch.features).to(device)
    frame_counts = torch.from_numpy(batch.frame_counts).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device.type)):
        logits, counts = model(features, frame_counts)
    return logits.float().log_softmax(dim=-1), counts


def ctc_losses(model: nn.Module, batch: Batch, device: torch.device) -> Tensor:
    """Each row's loss per character."""
    log_probabilities, counts = predict(model, batch, device)
    label_counts = torch.from_numpy(batch.label_counts).to(device)
    losses = F.ctc_loss(
        log_probabilities.transpose(0, 1),
        torch.from_numpy(batch.labels).to(device),
        counts,
        label_counts,
        blank=BLANK,
        reduction="none",
        zero_infinity=True,  # a transcript with more letters than frames must not end the run
    )
    return losses / label_counts
