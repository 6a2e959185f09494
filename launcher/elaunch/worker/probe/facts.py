"""What should be alike in all ranks' processes, whatever their framework."""

import os
import re
import sys
from pathlib import Path

import elaunch
from elaunch.frameworks.interface import fingerprint
from elaunch.redaction import redact
from elaunch.text import encodable

_SHARED = re.compile(
    r"(NCCL|TORCH_NCCL|TORCH_DISTRIBUTED|PYTORCH|XLA|JAX|CUBLAS|NVIDIA_TF32)_\w+|LIBTPU_INIT_ARGS"
)
# These rightly differ from rank to rank, or are nobody's business.
_PRIVATE = re.compile(
    r"DEVICE|PROCESS|RANK|HOST|IFNAME|HCA|ADDR|PORT|FILE|DIR|PATH|DEBUG|TOKEN|SECRET|KEY|PASS"
)


def process_facts() -> dict[str, str]:
    facts = {"Python": sys.version.split()[0], "elaunch": elaunch.__version__}
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    if script.is_file():
        facts["the script"] = fingerprint(script.read_bytes())
    for name, value in dict(os.environ).items():
        if _SHARED.fullmatch(name) and not _PRIVATE.search(name):
            facts[encodable(name)] = redact(encodable(value))[:2000]
    return facts
