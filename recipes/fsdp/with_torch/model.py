"""GPT-2's architecture in PyTorch, with no dropout. with_jax/model.py computes the same."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from ..sizes import Size


class Attention(nn.Module):
    """It has no weights. It is a module so that tensor parallelism can split its heads."""

    def forward(self, mixed: Tensor) -> Tensor:
        query, key, value = mixed.permute(2, 0, 3, 1, 4)  # each (rows, heads, tokens, depth)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm = nn.LayerNorm(size.width)
        self.attention_in = nn.Linear(size.width, 3 * size.width)
        self.attention = Attention()
        self.attention_out = nn.Linear(size.width, size.width)
        self.mlp_norm = nn.LayerNorm(size.width)
        self.mlp_in = nn.Linear(size.width, 4 * size.width)
        self.mlp_out = nn.Linear(4 * size.width, size.width)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        x = x + self.attention_out(self.attention(mixed))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh")
        result: Tensor = x + self.mlp_out(hidden)
        return result


class Decoder(nn.Module):
    """The whole model, or one pipeline stage of it. A weight has the same name in both."""

    def __init__(self, size: Size, stage: int = 0, stages: int = 1) -> None:
        super().__init__()
        self.width, self.is_first, self.is_last = size.width, stage == 0, stage == stages - 1
        if self.is_first or self.is_last:
            self.tokens = nn.Embedding(size.vocabulary, size.width)  # also the output layer
        if self.is_first:
            self.places = nn.Embedding(size.context, size.width)
        # In dividing the layers among stages, the input and output layers each count as a block.
        own = np.array_split(np.arange(-1, size.layers + 1), stages)[stage]
        self.blocks = nn.Sequential()
        for number in own[(own >= 0) & (own < size.layers)]:
            self.blocks.add_module(str(number), Block(size))
        if self.is_last:
            self.final_norm = nn.LayerNorm(size.width)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        """From tokens to each row's mean loss. Between two stages, `x` is the residual stream."""
        if self.is_first:
            x = self.tokens(x) + self.places.weight
        for block in self.blocks:
            x = block(x)
        if not self.is_last:
            return x
        logits = functional.linear(self.final_norm(x), self.tokens.weight).float()
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view_as(targets).mean(dim=1)
