import os

import hypothesis
import pytest

from harness import Launcher

# Before JAX starts: several devices, so that one process can hold real shardings.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "6"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def launcher(tmp_path):
    with Launcher(tmp_path) as started:
        yield started
