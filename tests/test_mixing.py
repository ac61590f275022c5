"""One batch from several stores."""

import numpy as np
import pytest
from scipy.stats import chisquare

import mmreplay
from mmreplay import Prioritized
from tests.support import add_episode


@pytest.fixture
def stores(new, tmp_path):
    """Observations tell their store: 30 from 0 that are read-only, and 10 from 100."""
    with new(at=tmp_path / "offline") as offline:
        add_episode(offline, range(31), extras={"both": 0, "only": 0})
    online = new(seed=1)
    add_episode(online, range(100, 111), extras={"both": 1})
    return new("r", at=tmp_path / "offline"), online


def test_fixed_shares_are_exact_or_exact_on_average(stores):
    mix = mmreplay.mix(stores, [1, 3])
    batch = mix.sample(8, n_step=2)
    assert batch.source.tolist() == [0] * 2 + [1] * 6 == batch.extras["both"].tolist()
    assert (batch.obs == batch.ids + 100 * batch.source).all()
    assert (list(batch.extras), batch.weights, len(mix)) == (["both"], None, 40)
    counts = [mix.sample(5, fields=()).source.sum() for _ in range(1000)]
    assert set(counts) == {3, 4} and np.mean(counts) == pytest.approx(3.75, abs=0.05)


def test_by_size_every_transition_is_equally_likely(stores):
    mix = mmreplay.mix(stores)
    obs = np.concatenate([mix.sample(50).obs for _ in range(200)])
    counts = np.unique(obs, return_counts=True)[1]
    assert len(counts) == 40 and chisquare(counts).pvalue > 0.001


def test_by_size_without_replacement_every_row_can_be_had(stores):
    mix = mmreplay.mix(stores)
    for _ in range(20):
        assert len(set(mix.sample(40, replace=False).obs.tolist())) == 40
    with pytest.raises(mmreplay.EmptyError, match="41 distinct"):
        mix.sample(41, replace=False)


def test_a_store_takes_its_own_batch_for_ids_but_not_that_of_a_mix(stores):
    online = stores[1]
    online.sampler = Prioritized()
    batch = online.sample_sequences(10, 2, replace=False, pad=True)
    online.update_priorities(batch, batch.obs[:, 0])
    assert online.priorities().tolist() == list(range(100, 110))
    with pytest.raises(mmreplay.Error, match="their mix"):
        online.update_priorities(mmreplay.mix(stores).sample(4), 1.0)


def test_priorities_go_back_to_their_stores(stores):
    for store in stores:
        store.sampler = Prioritized()
    mix = mmreplay.mix(stores, [1, 1])
    batch = mix.sample_sequences(20, 2, replace=False, pad=True)
    mix.update_priorities(batch, batch.obs[:, 0] + 0.5)
    assert stores[1].priorities().tolist() == (np.arange(100, 110) + 0.5).tolist()
    assert (stores[0].priorities(batch.ids[:10, 0]) == batch.ids[:10, 0] + 0.5).all()
    before = stores[0].priorities()
    for ids, priorities in (([0, 0], [7, np.nan]), ([0, 10], [7, 7])):
        with pytest.raises(mmreplay.Error):
            mix.update_priorities(ids, priorities, source=[0, 1])
    assert (stores[0].priorities() == before).all()


def test_probabilities_are_true_and_weights_undo_only_the_priorities(stores):
    stores[1].sampler = Prioritized(1, 0)
    stores[1].update_priorities([0], [11])
    mix = mmreplay.mix(stores, [1, 1])
    batch = mix.sample(20_000, beta=1)
    _, first, counts = np.unique(batch.obs, return_index=True, return_counts=True)
    assert batch.probabilities[first] == pytest.approx([1 / 60] * 30 + [11 / 40] + [1 / 40] * 9)
    assert chisquare(counts, batch.probabilities[first] * 20_000).pvalue > 0.001
    assert batch.weights[first] == pytest.approx([0.5] * 30 + [1 / 11] + [1] * 9)
    mix.update_priorities(batch, 2)
    assert stores[1].total_mass == 20


def test_a_store_that_starts_empty_is_checked_when_it_fills(stores, new):
    late = new(at=None)
    assert not mmreplay.mix([stores[0], late]).sample(9).source.any()
    mix = mmreplay.mix([stores[0], late], [1, 1])
    with pytest.raises(mmreplay.EmptyError, match="has a share"):
        mix.sample(2)
    late.add(0.5, 0, 0, 0.5, False)
    with pytest.raises(ValueError, match=r"obs is int64 \(\) in .*offline, and float32"):
        mix.sample(2)


@pytest.mark.parametrize("shares", [[1], [0, 0], [1, -1], [1, np.nan]])
def test_bad_shares_are_refused(stores, shares):
    with pytest.raises(ValueError, match="shares"):
        mmreplay.mix(stores, shares)


def test_by_size_a_store_that_has_no_window_yet_is_left_out(stores):
    mix = mmreplay.mix(stores)
    assert not any(mix.sample_sequences(16, 20).source.any() for _ in range(20))
    with pytest.raises(mmreplay.EmptyError, match="store: cannot draw"):
        mmreplay.mix(stores, [1, 1]).sample_sequences(16, 20)


def test_a_folder_finds_new_stores_and_commits(new, tmp_path):
    folder = tmp_path / "actors"
    pool = mmreplay.mix(folder, sampler=mmreplay.Prioritized(1, 0), seed=0, refresh_every=0)
    with pytest.raises(mmreplay.EmptyError):
        pool.sample(1)
    late = new(at=folder / "b")
    add_episode(late, range(3))
    assert len(pool) == 0
    late.commit()
    batch = pool.sample(50)
    pool.update_priorities(batch, np.where(batch.ids == 0, 5.0, 1.0))

    early = new(at=folder / "a")
    (folder / "logs").mkdir()
    pool.refresh()
    add_episode(early, [10, 11])
    early.commit()
    batch = pool.sample(200, beta=1)
    rows = zip(batch.source, batch.obs, batch.probabilities * 11, batch.weights, strict=True)
    assert {(s, o, round(p), round(5 * w)) for s, o, p, w in rows} == {
        (0, 0, 5, 1),
        (0, 1, 1, 5),
        (1, 10, 5, 1),
    }


def test_a_folder_is_drawn_as_one_store_whatever_its_stores_cannot_give(new, tmp_path):
    for name, episodes in {
        "long": [range(31)],
        "short": [range(100, 104)] + [range(3)] * 40,
    }.items():
        with new(at=tmp_path / name) as replay:
            for observations in episodes:
                add_episode(replay, observations, "T")
    pool = mmreplay.mix(tmp_path, seed=0)
    starts = np.concatenate([pool.sample_sequences(40, 3).obs[:, 0] for _ in range(200)])
    values, counts = np.unique(starts, return_counts=True)
    assert values.tolist() == [*range(28), 100]
    assert chisquare(counts).pvalue > 1e-3
    assert sorted(pool.sample_sequences(29, 3, replace=False).obs[:, 0]) == values.tolist()
    for options in ({"length": 3, "replace": False}, {"length": 31}):
        with pytest.raises(mmreplay.EmptyError):
            pool.sample_sequences(30, **options)


def test_columns_of_a_mix_follow_its_batches(stores):
    for mix in (mmreplay.mix(stores), mmreplay.mix(stores[::-1])):
        assert {key: len(values) for key, values in mix.column("extras").items()} == {"both": 40}
        batch = mix.sample_sequences(5, 3)
        assert (mix.column("obs", batch.ids, source=batch.source) == batch.obs).all()
