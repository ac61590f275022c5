"""Batches in PyTorch, TorchRL and JAX."""

import os

import numpy as np
import pytest
import torch

import mmreplay
from mmreplay.integrations.torch import to_tensordict, to_torch
from tests.support import moving_frames, run


@pytest.fixture
def replay(new):
    replay, frames = new(sampler=mmreplay.Prioritized()), moving_frames(104)
    for t in range(103):
        obs, next_obs = ({"screen": frames[i], "pair": (i, 0.5)} for i in (t, t + 1))
        replay.add(obs, t % 3, t, next_obs, t % 10 == 9, t % 25 == 24, extras={"logp": -1.0})
    return replay


def test_tensors_share_the_batchs_memory_and_keep_it_alive(replay):
    batch = replay.sample(200)
    tensors, screens = to_torch(batch), batch.obs["screen"].copy()
    assert tensors.obs["screen"].data_ptr() == batch.obs["screen"].ctypes.data
    assert tensors.next_obs["pair"][0].data_ptr() == batch.next_obs["pair"][0].ctypes.data
    assert (tensors.weights.dtype, tensors.mask, len(tensors)) == (torch.float32, None, 200)
    del batch
    replay.sample(200)
    assert np.array_equal(tensors.obs["screen"], screens)
    replay.update_priorities(tensors.ids, tensors.reward)
    assert to_torch(replay.sample(2, fields="obs.pair.1"), "meta").obs["pair"][1].is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_batches_reach_a_gpu_although_their_memory_is_reused(replay):
    sent = [to_torch(replay.sample(512), "cuda") for _ in range(20)]
    for batch in sent:
        assert np.array_equal(
            batch.obs["screen"].cpu(), replay.column("obs.screen", batch.ids.cpu())
        )


def test_torchrl_computes_our_n_step_targets_from_a_tensordict(replay):
    from tensordict.nn import TensorDictModule
    from torchrl.objectives.value import TD0Estimator

    batch = replay.sample(64, n_step=3, gamma=0.5)
    data = to_tensordict(batch)
    value = TensorDictModule(
        lambda t: t[:, None] * 1.0, [("observation", "pair", "0")], "state_value"
    )
    targets = TD0Estimator(gamma=0.5, value_network=value)(data)["value_target"]
    np.testing.assert_allclose(
        targets[:, 0], batch.reward + batch.discount * batch.next_obs["pair"][0]
    )
    assert data["next", "done"].tolist() == (batch.terminated | batch.truncated)[:, None].tolist()
    assert data["index"].tolist() == batch.ids.tolist()
    assert data["priority_weight"].shape == data["logp"].shape == (64,)

    windows = to_tensordict(replay.sample_sequences(5, 4, pad=True))
    assert windows.shape == windows["collector", "mask"].shape == (5, 4)
    assert windows["is_init"].shape == windows["next", "reward"].shape == (5, 4, 1)


def test_a_batch_is_a_jax_pytree():
    # In a child, because JAX's threads would make every later fork of this process unsafe.
    code = """
        import jax
        from mmreplay.integrations.jax import to_jax
        replay = mmreplay.open(None)
        for t in range(5):
            replay.add({"x": t}, 2**40 if t == 4 else 0, 1.0, {"x": t + 1}, t == 1)
        target = jax.jit(lambda b: b.reward + b.discount * b.next_obs["x"])
        batch = replay.get([0, 1, 2], gamma=0.5)
        print(target(batch).tolist(), jax.vmap(target)(to_jax(batch)).tolist())
        print(type(jax.tree.map(lambda a: a[:1], batch)).__name__)
        try: to_jax(replay.get([4]))
        except mmreplay.Error as error: print(error)"""
    targets, kind, error = run(code).splitlines()
    assert (targets, kind) == ("[1.5, 1.0, 2.5] [1.5, 1.0, 2.5]", "Batch")
    assert "jax_enable_x64" in error


OVERLAPPING = """
    frames = np.random.default_rng(0).integers(256, size=(45, 20, 30), dtype=np.uint8)
    replay = mmreplay.open(None, seed=0)
    for t in range(40):
        obs, after = (
            {"first": frames[k : k + 4], "last": np.stack(frames[k : k + 4], -1), "one": frames[k]}
            for k in (t, t + 1)
        )
        replay.add(obs, t, 0.0, after, False)
    batches = [
        replay.sample(8, overlap=True),
        replay.sample(1, overlap=True),
        replay.sample_sequences(8, 6, overlap=True),
        replay.sample_sequences(8, 6, overlap=True, history=2),
    ]
    def check(moved, batch):
        for key in batch.obs:
            assert np.array_equal(moved.obs[key], batch.obs[key])
            assert np.array_equal(moved.next_obs[key], batch.next_obs[key])
"""


def test_torch_moves_overlapping_frames_once():
    code = """
    from mmreplay.integrations._torch.moving import moved
    from mmreplay.integrations.torch import to_tensordict, to_torch
    for batch in batches:
        sent = []
        check(moved(to_torch(batch), lambda t: sent.append(t.nbytes) or t.clone()), batch)
        print(sum(size for size in sent if size >= 600) // 600 // len(batch))
        there = to_torch(batch, "meta")
        assert there.obs["first"].stride() == batch.obs["first"].strides
        assert there.next_obs["first"].storage_offset() and there.ids.is_meta
        after = to_tensordict(batch)["next", "observation", "last"]
        assert np.array_equal(after, batch.next_obs["last"])
    """
    assert run(OVERLAPPING + code).split() == ["12", "12", "27", "72"]


def test_jax_moves_overlapping_frames_once():
    code = """
    import jax
    from mmreplay.integrations.jax import to_jax
    put, sent = jax.device_put, []
    def counted(tree, device):
        sent.extend(a.nbytes for a in jax.tree.leaves(tree) if isinstance(a, np.ndarray))
        return put(tree, device)
    jax.device_put = counted
    for batch in batches:
        sent.clear()
        check(to_jax(batch), batch)
        print(sum(size for size in sent if size >= 600) // 600 // len(batch))
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    check(there := to_jax(batches[2], rows), batches[2])
    assert there.obs["last"].sharding == rows and len(jax.devices()) == 2
    """
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    assert run(OVERLAPPING + code, env=env).split() == ["12", "12", "27", "72"]
