"""The guard around a Ray that mmreplay starts. No Ray is started here."""

import os

import pytest
import ray

import mmreplay
from mmreplay.integrations.ray import ShardedReplay

pytestmark = pytest.mark.xdist_group("ray")


@pytest.mark.parametrize(
    "name",
    ["ray._private.ray_constants.ENABLE_RAY_CLUSTER", "ray._private.node.Node.start_api_server"],
)
def test_a_ray_that_cannot_be_kept_local_is_not_started(name, monkeypatch, path):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was about to start"))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.delattr(name)
    before = dict(os.environ)
    with pytest.raises(mmreplay.Error, match=f"loopback.*{name.split('.')[-1]}.*ray.init"):
        ShardedReplay(path)
    assert os.environ == before
    assert not path.exists()
