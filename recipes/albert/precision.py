"""Mixed precision. The weights, their gradients and LAMB's state are always fp32."""

from typing import Any

import torch

from elaunch import UsageError
from elaunch.recipes.common.torch_ranks import has_bf16

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(setting: str, device: torch.device) -> torch.dtype:
    if device.type == "cpu":  # most CPUs emulate 16-bit arithmetic, which is slower
        return _TYPES.get(setting, torch.float32)
    if setting == "bf16" and not has_bf16(device.type):
        name = torch.cuda.get_device_name(device)
        raise UsageError(f"this GPU ({name}) has no bf16. Set recipe.precision=fp16.")
    return _TYPES.get(setting, torch.bfloat16 if has_bf16(device.type) else torch.float16)


class LossScaler(torch.amp.GradScaler):
    """Keeps fp16's gradients from underflowing, and does nothing at another precision."""

    def __init__(self, precision: torch.dtype, device: torch.device) -> None:
        super().__init__(device.type, enabled=precision == torch.float16)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:  # a run that began on other hardware may have stored no scale
            super().load_state_dict(state_dict)
