"""What the recipes in PyTorch share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset


def has_bf16(device_type: str) -> bool:
    """Whether the device has bf16 in hardware. Emulated bf16 is slower than fp32."""
    return device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def loader(batches: Dataset[Any], sampler: Any, workers: int) -> Iterable[Any]:
    """Yields `batches.__getitems__(rows)` for each list of rows that a `job.sampler` picks."""
    return DataLoader(
        batches,
        batch_sampler=sampler,
        generator=sampler.generator,
        collate_fn=_already_collated,
        num_workers=workers,
    )


def _already_collated(batch: Any) -> Any:
    return batch
