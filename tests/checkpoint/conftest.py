import pytest

from elaunch.checkpoint import chunk_threads, device_digests, manifest, storage, write_plan
from elaunch.frameworks.jax import arrays as jax_arrays
from elaunch.frameworks.jax import device_blocks
from elaunch.frameworks.torch import arrays as torch_arrays


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 48 bytes, so that small arrays meet every boundary that large ones do."""
    monkeypatch.setattr(manifest, "CHUNK_BYTES", 48)
    monkeypatch.setattr(chunk_threads, "BATCH_BYTES", 96)
    monkeypatch.setattr(device_blocks, "_SMALL_BYTES", 24)
    monkeypatch.setattr(device_blocks, "_PINNED_ABOVE", 64)
    monkeypatch.setattr(device_blocks.JaxDeviceBlock, "largest_read", 96)
    monkeypatch.setattr(torch_arrays.TorchDeviceBlock, "largest_read", 48)
    monkeypatch.setattr(device_digests, "_SMALLEST", 32)
    monkeypatch.setattr(device_digests, "_SLAB", 24)
    monkeypatch.setattr(write_plan, "MAX_FILE_BYTES", 1000)


@pytest.fixture
def on_devices(monkeypatch):
    """Treats the CPU as an accelerator, whose memory can be reached only by copying."""
    monkeypatch.setattr(torch_arrays, "on_host", lambda tensor: False)
    monkeypatch.setattr(jax_arrays, "on_host", lambda device: False)


@pytest.fixture(params=["host", "device"])
def anywhere(request):
    if request.param == "device":
        request.getfixturevalue("on_devices")


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0, 0))
