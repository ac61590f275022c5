"""Prioritized draws: their distribution, their weights, and their life on disk."""

import numpy as np
import pytest
from scipy.stats import chisquare

import mmreplay
from mmreplay import Prioritized, Uniform
from tests.support import add_episode, disk_use, drawn, run


@pytest.fixture
def holding(new):
    def make(priorities, alpha=1.0, capacity=None, **options):
        replay = new(sampler=Prioritized(alpha, 0.0, **options), capacity=capacity)
        rows = np.arange(len(priorities))
        replay.extend(rows, rows, rows, rows + 1, False, priority=priorities)
        return replay

    return make


def by_id(replay, name="probabilities", **options):
    batch = replay.sample(len(replay), replace=False, **options)
    return getattr(batch, name)[np.argsort(batch.ids)].tolist()


def assert_drawn_as(ids, masses):
    counts, masses = np.bincount(ids, minlength=len(masses)), np.asarray(masses, float)
    assert not counts[masses == 0].any()
    expected = masses[masses > 0] / masses.sum() * len(ids)
    assert len(expected) == 1 or chisquare(counts[masses > 0], expected).pvalue > 0.001


@pytest.mark.parametrize("stratified", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 300])
def test_draws_follow_the_masses_up_to_the_newest(holding, size, stratified):
    priorities = np.array([*np.arange(size - 1) % 4, 8])
    replay = holding(priorities, 0.6, stratified=stratified)
    ids = np.concatenate([replay.sample(500).ids for _ in range(40)])
    assert_drawn_as(ids, priorities**0.6)


def test_stratified_draws_take_one_from_each_part(holding):
    assert holding([1, 1, 2, 0, 4], stratified=True).sample(8).ids.tolist() == [
        0,
        1,
        2,
        2,
        *[4] * 4,
    ]


@pytest.mark.parametrize("stratified", [False, True])
@pytest.mark.parametrize("hidden", [5, 1e12])
def test_rows_that_cannot_be_drawn_leave_the_others_in_proportion(new, hidden, stratified):
    replay = new(sampler=Prioritized(1, 0, stratified=stratified))
    priorities, known = np.array([1, hidden, 2, hidden, 3]), [True, False] * 2 + [True]
    replay.extend(*[np.arange(5)] * 4, False, has_next_obs=known, priority=priorities)
    batches = [replay.sample(7, beta=1) for _ in range(600)]
    assert_drawn_as(np.concatenate([batch.ids for batch in batches]), priorities * known)
    assert batches[0].probabilities == pytest.approx(priorities[batches[0].ids] / priorities.sum())
    assert batches[0].weights == pytest.approx(1 / priorities[batches[0].ids])


@pytest.mark.parametrize("others", [0, 20])
def test_without_replacement_each_draw_is_among_those_left(holding, others):
    replay = holding([1, 2, 5, *[0] * others])
    pairs = [replay.sample(2, replace=False, fields=()).ids @ [3, 1] for _ in range(2000)]
    masses = [1, 2, 5]
    assert_drawn_as(pairs, [a / 8 * b / (8 - a) * (a != b) for a in masses for b in masses])


def test_weights_are_normalised_over_the_buffer_or_the_batch(holding):
    replay = holding([1e-6, 1, 4])
    assert by_id(replay, "weights", beta=1) == pytest.approx([1, 1e-6, 0.25e-6])
    replay.sampler = Prioritized(1, 0, normalize="batch")
    batch = replay.sample(100, beta=0.5)
    assert set(zip(batch.ids.tolist(), batch.weights.tolist(), strict=True)) == {(1, 1), (2, 0.5)}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, 1e300, "x", 1j])
def test_a_bad_priority_changes_nothing(holding, bad):
    replay = holding([1, 4], capacity=8)
    for call in (
        lambda: replay.update_priorities([0, 1], [200, bad]),
        lambda: replay.add(2, 0, 0, 3, False, priority=bad),
    ):
        with pytest.raises(ValueError, match="priorit"):
            call()
    assert by_id(replay, "weights", beta=1) == [1, 0.25]
    replay.add(2, 0, 0, 3, False)
    assert replay.priorities().tolist() == [1, 4, 4]


def test_update_rules(holding):
    replay = holding([1] * 6, capacity=4)
    replay.update_priorities([[2, 2], [-1, 0]], [[3, 2], [50, 60]])
    replay.update_priorities([3, 4], [[0.5], [0.25]])
    replay.add(6, 0, 0, 7, False)
    assert replay.priorities().tolist() == [0.5, 0.25, 1, 3]
    for ids in ([7], [-2]):
        with pytest.raises(KeyError, match="never been held"):
            replay.update_priorities(ids, 1)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        replay.update_priorities([3, 4], [1, 2, 3])


def test_priorities_on_a_masked_batch(new):
    replay = new(sampler=Prioritized())
    replay.add_batch(*[[0, 1, 2]] * 4, False, mask=[1, 0, 1], priority=[2, np.nan, 3])
    assert replay.priorities().tolist() == [2, 3]


def test_all_zero_mass_raises_and_changes_nothing(holding, new, path):
    replay = holding([0, 0])
    replay.commit()
    header = (path / "index.json").read_bytes()
    with pytest.raises(mmreplay.EmptyError, match="mass above zero"):
        replay.sample(1)
    replay.commit()
    assert (path / "index.json").read_bytes() == header


def test_a_uniform_store_says_what_priorities_need(new):
    replay = new()
    replay.add(0, 0, 0, 0, False)
    assert replay.sample(1).weights is None
    for call in (
        lambda: replay.update_priorities([0], [1]),
        lambda: replay.add(0, 0, 0, 0, False, priority=1),
    ):
        with pytest.raises(ValueError, match="Prioritized"):
            call()
    assert len(replay) == 1


def test_a_new_row_gets_the_highest_priority_unrounded(holding):
    replay = holding([1], 0.5)
    replay.update_priorities([0], [6.25])
    replay.add(2**53 + 1, 0, 0, 0, False)
    assert (replay.total_mass, by_id(replay)) == (5, [0.5, 0.5])
    assert by_id(replay, "obs") == [0, 2**53 + 1]


def test_alpha_is_applied_once_and_can_change(holding):
    replay = holding([1, 16], 0.5)
    assert by_id(replay) == pytest.approx([0.2, 0.8])
    replay.add(2, 0, 0, 3, False)
    assert by_id(replay) == pytest.approx([1 / 9, 4 / 9, 4 / 9])
    replay.sampler = Prioritized(0, 0)
    assert by_id(replay) == pytest.approx([1 / 3] * 3)
    replay.sampler = Prioritized(1, 0)
    assert by_id(replay) == pytest.approx([1 / 33, 16 / 33, 16 / 33])


def test_another_process_goes_on_with_the_same_priorities_and_batch(holding, path, tmp_path):
    replay = holding([1, 2, 5])
    replay.snapshot(tmp_path / "saved")
    batch = replay.sample(20)
    code = (
        "b = mmreplay.open(sys.argv[1]).sample(20); print(b.ids.tolist(), b.probabilities.tolist())"
    )
    assert run(code, tmp_path / "saved") == f"{batch.ids.tolist()} {batch.probabilities.tolist()}"
    assert by_id(replay) == [0.125, 0.25, 0.625]


def test_a_store_reopens_under_other_samplers(new):
    with new() as replay:
        add_episode(replay, range(4))
    with new(sampler=Prioritized(1, 0)) as replay:
        assert by_id(replay) == pytest.approx([1 / 3] * 3)
        replay.update_priorities([0, 1], [0, 3])
    with new(sampler=Uniform()) as replay:
        replay.add(3, 0, 0, 4, False)
        assert drawn(replay) == [0, 1, 2, 3]
    assert (new("r").sampler, new("r").priorities().tolist()) == (Uniform(), [0, 3, 1, 3])


def test_a_reader_keeps_its_own_priorities_and_takes_the_writers_for_new_rows(holding, new):
    writer = holding([1, 2, 3], capacity=4)
    writer.commit()
    reader, follower = new("r"), new("r")
    reader.update_priorities([1], [9])
    follower.sample(1)
    writer.update_priorities([1, 2], [5, 6])
    writer.extend(*[[0, 0]] * 4, False, priority=[0.5, 0.25])
    writer.commit()
    assert reader.refresh() and follower.refresh()
    assert reader.priorities().tolist() == [9, 3, 0.5, 0.25]
    assert follower.priorities().tolist() == writer.priorities().tolist() == [5, 6, 0.5, 0.25]


def test_the_journal_grows_by_the_change_and_is_compacted(holding, new, path):
    rng, replay = np.random.default_rng(0), holding(np.ones(20_000))
    replay.commit()
    sizes = [disk_use(path)]
    for _ in range(40):
        replay.update_priorities(rng.integers(20_000, size=1000), rng.random(1000))
        replay.commit()
        sizes.append(disk_use(path))
    assert np.diff(sizes).max() < 13_000 and max(sizes) - sizes[0] < 110_000
    assert (new("r").priorities() == replay.priorities()).all()


@pytest.mark.parametrize("alpha", [0.0, 0.7, 1.0, 2.0])
def test_rank_based_is_exact_for_priorities_apart_and_shares_ties(holding, alpha):
    replay = holding([5, 1000, 0, 5, 7], alpha, rank_based=True)
    tie = (3.0**-alpha + 4.0**-alpha) / 2
    masses = np.array([tie, 1, 5.0**-alpha, tie, 2.0**-alpha])
    assert by_id(replay) == pytest.approx(masses / masses.sum())
    assert by_id(replay, "weights", beta=1) == pytest.approx(masses.min() / masses)
    assert_drawn_as(replay.sample(20_000).ids, masses)


def test_rank_based_is_close_to_a_full_sort_of_a_large_store(holding):
    priorities = np.random.default_rng(0).lognormal(size=100_000)
    replay = holding(priorities, 0.7, rank_based=True)
    ranks = np.argsort(np.argsort(-priorities)) + 1
    exact = ranks**-0.7 / (ranks**-0.7).sum()
    assert replay.total_mass == pytest.approx((ranks**-0.7).sum(), rel=1e-6)
    found = np.array(by_id(replay))
    assert np.abs(found - exact).sum() / 2 < 0.005  # total variation distance
    octaves = np.log2(ranks).astype(int)
    assert_drawn_as(octaves[replay.sample(50_000).ids], np.bincount(octaves, found))


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"alpha": 7}, {"epsilon": np.nan}, {"normalize": 1}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Prioritized(**options)


def test_a_large_journal_is_rewritten_a_part_at_each_commit(new, path, monkeypatch):
    monkeypatch.setattr("mmreplay.table.priorities.SWEEP_ROWS", 1000)
    replay, rng = new(capacity=20_000, sampler=mmreplay.Prioritized()), np.random.default_rng(0)
    replay.extend(*np.zeros((4, 20_000)), False)
    replay.commit()
    reader, sizes = new("r"), []
    for _ in range(120):
        replay.extend(*np.zeros((4, 7)), False)
        replay.update_priorities(rng.choice(replay.ids, 200), rng.random(200))
        replay.commit()
        reader.refresh()
        assert np.array_equal(reader.priorities(), replay.priorities())
        sizes.append(replay._table._open_store.journal("priorities").size)
    assert np.array_equal(new("r").priorities(), replay.priorities())
    assert max(np.diff(sizes)) < 20_000  # a whole rewrite has 80,000
    assert 2 <= (np.diff(sizes) < 0).sum() <= 10
    assert max(sizes) < 15 * 20_000
