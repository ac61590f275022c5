"""`render` and `view`."""

import json
import signal
import urllib.request

import numpy as np
import pytest
from PIL import Image, ImageSequence

import mmreplay
from tests.support import add_episode, moving_frames

FRAMES = moving_frames(20)


@pytest.fixture
def episodes(store):
    with mmreplay.open(store) as replay:
        for times in (range(4), range(8, 16)):
            stacks = [np.moveaxis(FRAMES[t : t + 4], 0, 2) for t in times]
            add_episode(
                replay, [{"eye": s, "wrist": s[:20, :16, 3], "v": 0.0} for s in stacks], "T"
            )


def test_a_gif_has_the_newest_frame_of_each_observation(cli, store, episodes, tmp_path):
    result = cli("render", store, "--episode", -1, tmp_path / "a.gif", "--field", "eye", "--json")
    assert json.loads(result.stdout)["frames"] == 8
    with Image.open(tmp_path / "a.gif") as gif:
        shown = [np.array(frame.convert("L")) for frame in ImageSequence.Iterator(gif)]
    assert np.array_equal(shown, FRAMES[11:19])


def test_a_sheet_has_every_camera(cli, store, episodes, tmp_path):
    cli("render", store, tmp_path / "a.png", "--frames", 2, "--scale", 2)
    sheet = np.array(Image.open(tmp_path / "a.png").convert("L"))
    assert np.array_equal(sheet[:48:2, :60:2], FRAMES[3])
    assert np.array_equal(sheet[:40:2, -32::2], FRAMES[6, :20, :16])


def test_render_refuses_in_one_line(refusal, store, episodes, tmp_path):
    (tmp_path / "mine.gif").write_text("mine")
    assert "--force" in refusal("render", store, tmp_path / "mine.gif")
    (tmp_path / "folder.gif").mkdir()
    assert "is a folder" in refusal("render", store, tmp_path / "folder.gif", "--force")
    (tmp_path / "folder.gif").rmdir()
    assert ".gif or .png" in refusal("render", store, tmp_path / "a.mp4")
    assert "holds 2 episodes" in refusal("render", store, tmp_path / "a.gif", "--episode", 2)
    assert "obs.wrist" in refusal("render", store, tmp_path / "a.gif", "--field", "v")
    with mmreplay.open(tmp_path / "vectors") as replay:
        add_episode(replay, range(3))
    assert "no images" in refusal("render", tmp_path / "vectors", tmp_path / "a.gif")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.gif", "store", "vectors"]


def test_view_serves_until_it_is_interrupted(spawn, refusal, store, episodes):
    child = spawn("view", store, "--port", 0)
    url = child.stdout.readline().split()[-1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        assert b"<title>mmreplay" in response.read()
    assert "cannot listen" in refusal("view", store, "--port", url.split(":")[2][:-1])
    child.send_signal(signal.SIGINT)
    assert (child.communicate(timeout=30), child.returncode) == (("", ""), 0)
