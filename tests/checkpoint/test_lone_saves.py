"""Ranks that each call `elaunch.save` with no sharded array in their trees."""

import elaunch
from harness import run_ranks

STAGES = """
import os, warnings, torch, torch.distributed as dist, elaunch

dist.init_process_group("gloo")
rank = dist.get_rank()
stage, replica = {f"layer{rank}": torch.ones(2)}, {"layer": torch.ones(2)}
with warnings.catch_warnings(record=True) as caught:
    for turn in range(2):
        if turn == rank:
            elaunch.save(stage, "alone")
            elaunch.save(replica, "replicas")
        dist.barrier()
    elaunch.save(stage, "together", collective=True)
said = [str(each.message) for each in caught if "collective=True" in str(each.message)]
assert len(said) == rank and all("had layer0" in each for each in said), said
dist.barrier()
os._exit(0)  # gloo's threads may abort a Python that is shutting down
"""


def test_a_stage_that_replaces_another_stages_save_warns(tmp_path):
    run_ranks(tmp_path, 2, "-c", STAGES)
    assert elaunch.load(tmp_path / "alone").keys() == {"layer1"}
    assert elaunch.load(tmp_path / "together").keys() == {"layer0", "layer1"}
