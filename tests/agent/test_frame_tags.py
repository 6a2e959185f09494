"""The tags that the agent puts on elaunch's own stack frames."""

import importlib.util

import pytest

from elaunch.agent import frame_tags
from elaunch.protocol.diagnostics import Frame, FrameTag


def frame_in(module):
    return Frame("f", f"/other/site-packages/{module.replace('.', '/')}.py", 1)


@pytest.mark.parametrize(
    "module", [frame_tags.PROBE_THREAD, *frame_tags.SCRIPT_STARTERS, *frame_tags.TAGS]
)
def test_each_named_module_exists(module):
    assert importlib.util.find_spec(module)


@pytest.mark.parametrize(
    ("frame", "tag"),
    [
        *((frame_in(module), tag) for module, tag in frame_tags.TAGS.items()),
        (frame_in("elaunch.worker.job"), FrameTag.ELAUNCH),
        (frame_in("elaunch.recipes.albert.train"), FrameTag.NONE),
        (Frame("f", "/home/me/elaunch/worker/my_script.py", 1), FrameTag.NONE),
    ],
)
def test_a_frame_is_tagged_by_its_module(frame, tag):
    assert [each.tag for each in frame_tags.tagged([frame])] == [tag]


def test_the_frames_that_start_a_script_are_left_out():
    script = Frame("main", "/home/me/train.py", 3)
    starters = [Frame("run", "<frozen runpy>", 1), *map(frame_in, frame_tags.SCRIPT_STARTERS)]
    assert frame_tags.tagged([script, *starters]) == (script,)


def test_the_thread_of_the_probe_is_left_out():
    assert frame_tags.tagged([Frame("f", "/x.py", 1), frame_in(frame_tags.PROBE_THREAD)]) == ()
