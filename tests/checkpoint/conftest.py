import pytest

from elaunch.checkpoint import manifest, pipeline, shares, storage
from elaunch.frameworks.jax import arrays as jax_arrays
from elaunch.frameworks.torch import arrays as torch_arrays


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 48 bytes, so that small arrays meet every boundary that large ones do."""
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 48)
    monkeypatch.setattr(pipeline, "BATCH_BYTES", 96)
    monkeypatch.setattr(jax_arrays, "_SMALL_BYTES", 24)
    monkeypatch.setattr(shares, "MAX_FILE_BYTES", 1000)


@pytest.fixture(params=["host", "device"])
def anywhere(request, monkeypatch):
    """Also treats the CPU as an accelerator, whose memory can be reached only by copying."""
    if request.param == "device":
        monkeypatch.setattr(torch_arrays, "on_host", lambda tensor: False)
        monkeypatch.setattr(jax_arrays, "on_host", lambda device: False)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(storage.folder, "RETRY_PAUSES", (0, 0))
