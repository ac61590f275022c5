"""Windows, write-backs, epochs, episodes and the options of n-step returns."""

import numpy as np
import pytest
from scipy.stats import chisquare

import mmreplay
from mmreplay.sampling import draws, epochs, runs
from tests.support import add_episode, assert_same, disk_use, drawn, moving_frames


def starts(replay, length, **options):
    return np.unique(replay.sample_sequences(3000, length, **options).ids[:, 0], return_counts=True)


@pytest.fixture
def three_episodes(new):
    replay = new()
    for first, stop in ((0, 2), (2, 5), (5, 9)):
        add_episode(replay, range(10 * first, 10 * first + stop - first + 1), "T")
    return replay


def test_full_windows_are_drawn_uniformly(three_episodes):
    ids, counts = starts(three_episodes, 3)
    assert ids.tolist() == [2, 5, 6] and chisquare(counts).pvalue > 0.001


def test_prioritized_windows_do_not_cross_episodes(three_episodes):
    three_episodes.sampler = mmreplay.Prioritized(1, 0)
    three_episodes.update_priorities([1, 4, 6], [1e6, 1e6, 2])
    ids, counts = starts(three_episodes, 3)
    assert ids.tolist() == [2, 5, 6] and chisquare(counts, [750, 750, 1500]).pvalue > 0.001
    assert three_episodes.sample_sequences(4, 3).weights.shape == (4,)


def test_stride_counts_from_the_start_of_the_run(three_episodes):
    assert starts(three_episodes, 2, stride=2)[0].tolist() == [0, 2, 5, 7]
    assert starts(three_episodes, 2, stride=2, pad=True)[0].tolist() == [0, 2, 4, 5, 7]


def test_windows_across_episodes_mark_starts_and_keep_final_observations(three_episodes):
    batch = three_episodes.get_sequences([1], 5, cross_runs=True)
    assert batch.obs.tolist() == [[1, 20, 21, 22, 50]]
    assert batch.next_obs.tolist() == [[2, 21, 22, 23, 51]]
    assert batch.is_first.tolist() == [[False, True, False, False, True]]
    assert starts(three_episodes, 8, cross_runs=True)[0].tolist() == [0, 1]


def test_padded_windows_from_episode_starts_of_interleaved_streams(new):
    replay = new()
    for obs in (1, 11, 2, 12, 3):
        replay.add(obs, 0, 1, obs + 1, False, stream=obs // 10)
    batch = replay.sample_sequences(2, 3, pad=True, episode_starts=True, replace=False)
    found = sorted(zip(batch.obs.tolist(), batch.mask.tolist(), batch.ids.tolist(), strict=True))
    assert found == [([1, 2, 3], [1, 1, 1], [0, 2, 4]), ([11, 12, 0], [1, 1, 0], [1, 3, -1])]


def test_long_windows_of_stacks_cross_segments(new, tiny_segments):
    frames, replay = moving_frames(204), new()
    stacks = np.stack([frames[i : i + 4] for i in range(201)])
    add_episode(replay, stacks)
    batch = replay.sample_sequences(5, 150)
    assert_same((batch.obs, batch.next_obs), (stacks[batch.ids], stacks[batch.ids + 1]))


def test_a_window_longer_than_every_run_raises_and_changes_nothing(new, tmp_path):
    replay, twin = new(), new(at=tmp_path / "twin")
    rows = np.arange(200_000)
    for store in (replay, twin):
        store.extend(rows, rows, rows, rows + 1, rows % 5000 == 4999)
    with pytest.raises(mmreplay.EmptyError, match="window as long"):
        replay.sample_sequences(16, 5001)
    assert_same(replay.sample_sequences(2, 5000).ids, twin.sample_sequences(2, 5000).ids)


@pytest.fixture
def recurrent(new):
    replay = new(schema={"extras": {"h": mmreplay.Field(mutable=True)}}, capacity=100)
    add_episode(replay, range(104), extras={"h": np.zeros(64, np.float32), "fixed": 0})
    return replay


def test_recurrent_state_is_written_back_along_padded_windows(recurrent, new):
    batch = recurrent.get_sequences([50, 101], 3)
    state = np.where(batch.mask[..., None], batch.ids[..., None] + np.zeros(64), np.nan)
    recurrent.update_extras(batch.ids, {"h": state})
    recurrent.close()
    assert new().get_sequences([49, 101], 3).extras["h"][..., 0].tolist() == [
        [0, 50, 51],
        [101, 102, 0],
    ]


def test_a_bad_write_back_changes_nothing(recurrent):
    for values, message in [
        ({"h": np.ones((1, 64)), "fixed": [1]}, "fixed is not mutable"),
        ({"h": np.ones(64)}, r"shape \(1, 64\)"),
        ({"other": [1]}, "keys among"),
    ]:
        with pytest.raises(ValueError, match=message):
            recurrent.update_extras([50], values)
    assert not recurrent.column("h").any()


def test_write_backs_take_bounded_space(recurrent, new, path):
    for i in range(200):
        recurrent.update_extras(recurrent.ids, {"h": np.full((100, 64), i)})
    recurrent.commit()
    assert disk_use(path) < 400_000 and (new("r").column("h") == 199).all()


@pytest.mark.parametrize("count", [2, 9])
def test_without_replacement_is_uniform_in_every_position(new, count):
    replay = new()
    add_episode(replay, range(11))
    ids = np.array([replay.sample(count, replace=False, fields=()).ids for _ in range(1500)])
    assert all(len(set(row)) == count for row in ids.tolist())
    assert min(chisquare(np.bincount(ids[:, k])).pvalue for k in (0, -1)) > 0.001
    with pytest.raises(ValueError, match="cannot draw 11"):
        replay.sample(11, replace=False)


def test_epochs_give_full_batches_and_a_new_order_each_pass(new):
    replay = new(capacity=10)
    add_episode(replay, range(14))
    ids = [batch.ids.tolist() for batch in replay.epochs(4, passes=2)]
    assert list(map(len, ids)) == [4, 4, 2] * 2 and ids[:3] != ids[3:]
    assert np.sort(np.concatenate(ids[:3])).tolist() == list(replay.ids)
    ordered = replay.epochs(4, shuffle=False, drop_last=True)
    assert [batch.obs.tolist() for batch in ordered] == [[3, 4, 5, 6], [7, 8, 9, 10]]


def test_an_epoch_skips_what_is_evicted_during_it(new):
    replay = new(capacity=10)
    add_episode(replay, range(11))
    batches = replay.epochs(2, shuffle=False)
    next(batches)
    add_episode(replay, range(10, 16))
    assert [batch.ids.tolist() for batch in batches] == [[5, 6], [7, 8], [9]]


@pytest.mark.parametrize("count", [65_537, 262_144, 300_001])
def test_a_large_pass_is_a_well_mixed_permutation_in_small_blocks(count):
    blocks = list(epochs.blocks(count, np.random.default_rng(0)))
    order = np.concatenate(blocks)
    assert max(map(len, blocks)) <= 65_536 and (np.sort(order) == np.arange(count)).all()
    tenth = order * 10 // count
    for other in (np.arange(count) * 10 // count, np.roll(tenth, 1)):  # its place; its neighbour
        assert chisquare(np.bincount(tenth * 10 + other)).pvalue > 0.001


def test_episodes_are_summed_across_chunks_and_read_lazily(new, monkeypatch):
    monkeypatch.setattr(runs, "CHUNK_ROWS", 3)
    replay = new(capacity=11)
    for t in range(6):
        replay.add_batch([t, t], [0, 0], [1, t], [t + 1] * 2, [t == 1, False], [t == 4, t == 5])
    found = [(e.stream, len(e), e.total_reward, e.ending, e.has_start) for e in replay.episodes()]
    assert found == [
        (1, 6, 15, "truncated", True),
        (0, 1, 1, "terminated", False),
        (0, 3, 3, "truncated", True),
        (0, 1, 1, None, True),
    ]
    oldest, other = replay.episodes(complete=True)
    assert other.get(n_step=2).next_obs.tolist() == [4, 5, 5]
    replay.add(0, 0, 0, 0, False)
    with pytest.raises(KeyError, match="not held"):
        oldest.get()


@pytest.mark.parametrize("reward", [np.float16(1), np.int8([1, 2]), np.zeros(0)], ids=repr)
def test_returns_span_rewards_on_disk_and_in_memory(new, monkeypatch, reward):
    monkeypatch.setattr(runs, "CHUNK_ROWS", 4)
    replay = new(schema={"reward": reward.dtype})
    for t in range(15):
        replay.add(t, 0, reward * t, t + 1, t % 5 == 4)
        if t == 9:
            replay.commit()
    totals = [episode.total_reward for episode in replay.episodes()]
    assert np.array_equal(totals, [reward.astype(float) * total for total in (10, 35, 60)])


def test_offsets_broadcast_and_pass_padding_through(three_episodes):
    assert three_episodes.offset([[3], [-1]], [-2, -1, 0, 1, 2]).tolist() == [
        [-1, 2, 3, 4, -1],
        [-1] * 5,
    ]
    assert three_episodes.remaining([5, 8, -1]).tolist() == [3, 0, -1]


def test_rewards_are_transformed_step_by_step_before_the_sum(new):
    replay = new()
    add_episode(replay, range(4), "X", rewards=[5, -7, 9])
    assert replay.get([0], n_step=3, gamma=0.5, reward_transform=np.sign).reward == [0.75]
    shifted = replay.get([0, 2], n_step=3, gamma=1, reward_transform=lambda r: r + 100)
    assert shifted.reward.tolist() == [307, 109]
    assert replay.get([1], reward_transform=np.sign).reward == [-1]
    with pytest.raises(ValueError, match="reward_transform"):
        replay.get([0, 1], reward_transform=np.sum)


def test_full_windows_have_all_steps_or_terminate(new):
    replay = new()
    for end in ("X", "T", ""):
        add_episode(replay, range(4), end)
    assert drawn(replay, n_step=3, full_windows=True) == [0, 3, 4, 5, 6]


def test_an_unknown_option_is_named(three_episodes):
    with pytest.raises(TypeError, match="n_steps"):
        three_episodes.sample(1, n_steps=3)


def test_rows_between_strides_take_no_part_in_priorities(new):
    replay = new(sampler=mmreplay.Prioritized(1, 0), capacity=30)
    add_episode(replay, range(21))
    replay.update_priorities([0, 10], [1e-9, 3e-9])
    assert set(replay.sample_sequences(99, 5, stride=10).probabilities.round(6)) == {0.25, 0.75}
    add_episode(replay, range(20, 36))
    replay.update_priorities([10, 20, 21, 30], [1, 1, 50, 2])
    ids, counts = starts(replay, 5, stride=10)
    assert ids.tolist() == [10, 20, 30] and chisquare(counts, [750, 750, 1500]).pvalue > 0.001


def test_the_parts_of_a_pass_hold_each_id_once(new):
    replay = new()
    add_episode(replay, range(101))
    parts = [replay.epochs(7, rng=3, ids=range(10, 90), part=(k, 3)) for k in range(3)]
    assert sorted(i for part in parts for batch in part for i in batch.ids) == list(range(10, 90))
    for options in ({"part": (0, 2)}, {"part": (2, 2), "rng": 0}, {"ids": range(101)}):
        with pytest.raises(mmreplay.Error):
            replay.epochs(7, **options)


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"n_step": 3, "full_windows": True}])
def test_rows_that_can_start_no_sequence_do_not_swamp_a_prioritized_draw(new, monkeypatch, options):
    """They keep the highest priority, since they are never drawn."""
    replay = new(sampler=mmreplay.Prioritized(1, 0), capacity=900)
    reader = new("r")
    monkeypatch.setattr(draws, "_scan", None)
    for t in range(600):
        replay.add_batch([t, t], [0, 0], np.zeros(2), [t + 1, t + 1], [t % 50 == 49, t % 7 == 6])
        if t % 97 == 96:
            passed = replay.epochs(999, length=20, shuffle=False, fields=(), **options)
            starts = np.concatenate([batch.ids[:, 0] for batch in passed])
            replay.update_priorities(starts, 1e-6 * (1 + starts // 2 % 3))
            replay.commit()
            reader.refresh()
            drawn = [
                source.sample_sequences(20_000, 20, rng=t, fields=(), **options).ids[:, 0]
                for source in (replay, reader, new("r"))
            ]
            assert drawn[0].tolist() == drawn[1].tolist() == drawn[2].tolist()
            found, counts = np.unique(drawn[0], return_counts=True)
            masses = 1 + starts // 2 % 3
            assert found.tolist() == starts.tolist()
            assert chisquare(counts, 20_000 * masses / masses.sum()).pvalue > 1e-4
