"""ALBERT: a BERT with narrow embeddings, whose layers share their weights. It has no dropout."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from elaunch.recipes.common.text.vocabulary import PAD

from .sizes import Size


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.mix = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.output_norm = nn.LayerNorm(width)

    def forward(self, states: Tensor, visible: Tensor) -> Tensor:
        query, key, value = (
            project(states).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, visible)
        states = self.attention_norm(states + self.mix(attended.transpose(1, 2).flatten(2)))
        output: Tensor = self.output_norm(states + self.feed_forward(states))
        return output


class Albert(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, narrow = size.width, size.embedding_width
        self.words = nn.Embedding(size.vocabulary, narrow)
        self.positions = nn.Embedding(size.length, narrow)
        self.segments = nn.Embedding(2, narrow)
        self.widen = nn.Sequential(nn.LayerNorm(narrow), nn.Linear(narrow, width))
        self.layers = nn.ModuleList([Layer(width, size.heads)] * size.layers)
        self.narrow = nn.Sequential(nn.Linear(width, narrow), nn.GELU(), nn.LayerNorm(narrow))
        self.word_head = nn.Linear(narrow, size.vocabulary)
        self.order_head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))

        std = 0.02 * math.sqrt(768 / width)  # as in ALBERT-base, and larger for a narrower model
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=std)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)
        self.word_head.weight = self.words.weight

    def forward(self, tokens: Tensor, segments: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """Logits for the tokens at `places`, and for whether the segments were swapped."""
        states = self.widen(self.words(tokens) + self.positions.weight + self.segments(segments))
        visible = (tokens != PAD)[:, None, None, :]
        for layer in self.layers:
            states = layer(states, visible)
        hidden = torch.take_along_dim(states, places[..., None], dim=1)
        return self.word_head(self.narrow(hidden)), self.order_head(states[:, 0])
