"""Files written by the real tools, against what their environments really did."""

import numpy as np
import pytest

import mmreplay
from tests.support import ROOT

SAMPLES = ROOT.parent / "shared" / "datasets"
NAMES = sorted(path.name.removesuffix(".truth.npz") for path in SAMPLES.glob("*.truth.npz"))


def flattened(tree, name):
    if not isinstance(tree, dict):
        return {name: tree}
    return {k: v for key, part in tree.items() for k, v in flattened(part, f"{name}.{key}").items()}


@pytest.mark.skipif(not NAMES, reason="the sample datasets are not beside this checkout")
@pytest.mark.parametrize("name", NAMES or ["none"])
def test_a_sample_imports_as_its_truth(name, path, new):
    summary = mmreplay.import_dataset(SAMPLES / name, path)
    truth, replay = dict(np.load(SAMPLES / f"{name}.truth.npz")), new("r")
    batch, known = replay.get(replay.ids), truth["has_next_obs"]
    assert (summary.transitions, summary.episodes) == (len(known), (truth["aux.t"] == 0).sum())
    assert (batch.has_next_obs == known).all()
    assert (replay.column("is_first") == (truth["aux.t"] == 0)).all()

    found = flattened(batch.obs, "obs") | flattened(batch.next_obs, "next_obs")
    assert set(found) == {key for key in truth if key.startswith(("obs", "next_obs"))}
    for key, values in found.items():
        rows = known if key.startswith("next") else slice(None)
        assert (values.shape, values.dtype) == (truth[key].shape, truth[key].dtype)
        error = np.abs(values[rows].astype(float) - truth[key][rows])
        assert error.mean() < 4 if "jpeg" in name else not error.any()
    assert batch.action.shape == truth["action"].shape
    np.testing.assert_allclose(batch.action, truth["action"], rtol=0, atol=1e-6 * ("sac" in name))
    if "diffusion" not in name:
        assert (batch.reward == truth["reward"]).all()
        differences = [(getattr(batch, k) != truth[k]).sum() for k in ("terminated", "truncated")]
        assert differences == [2 * ("legacy" in name)] * 2
