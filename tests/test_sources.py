"""The contract of a source: every reading verb and option, on each kind, against the model.

Each kind holds the same rows. An action is the row's number in the model.
"""

import pickle
from contextlib import ExitStack

import numpy as np
import pytest
from scipy.stats import chisquare

import mmreplay
from mmreplay.sources.list_mix import ListMix
from tests.model import Model, Row
from tests.support import assert_same, moving_frames, stack

pytestmark = pytest.mark.xdist_group("ray")

STREAMS, ROWS = 4, 120
FRAMES = moving_frames(ROWS + 10)
SAMPLER = mmreplay.Prioritized(1, 0)
VIEWS = [{}, {"n_step": 3, "gamma": 0.5}, {"history": 3}, {"history": 2, "padding": "repeat"}]
SEQUENCES = [
    {},
    {"pad": True},
    {"cross_runs": True},
    {"stride": 2},
    {"pad": True, "episode_starts": True},
]


def observation(stream, t):
    goal = np.float32([stream, t])
    return {"screen": FRAMES[t : t + 2], "achieved_goal": goal, "desired_goal": goal * 0}


def row_of(i):
    """Stream 0 terminates, 1 is truncated, 2 loses a next_obs, and 3 begins runs mid-episode."""
    t, stream = divmod(i, STREAMS)
    ends = t % 7 == 6
    next_obs = None if ends and stream == 2 else observation(stream, t + 1 + (ends and stream == 3))
    flags = ends and stream == 0, ends and stream == 1
    first = False if stream == 3 else None
    obs = observation(stream, t)
    return Row(obs, i, np.float32(i % 5), next_obs, *flags, stream, {"h": -i}, first)


@pytest.fixture(scope="module")
def model():
    model = Model(None)
    for i in range(ROWS):
        model.add(row_of(i))
    return model


def priority_of(i):
    return 1.0 + i % 3


@pytest.fixture(scope="module", params=["writer", "reader", "list mix", "folder mix", "shards"])
def source(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("source")
    with ExitStack() as stack:
        if kind == "shards":
            from mmreplay.integrations.ray import ShardedReplay

            request.getfixturevalue("cluster")
            stores = [ShardedReplay(folder, 3, sampler=SAMPLER, seed=0)]
        else:
            count = 3 if "mix" in kind else 1
            stores = [mmreplay.open(folder / str(k), sampler=SAMPLER, seed=k) for k in range(count)]
        for store in stores:
            stack.enter_context(store)
        for i in range(ROWS):
            stores[i % STREAMS % len(stores)].add(**row_of(i)._asdict(), priority=priority_of(i))
        for store in stores:
            store.commit()
        if kind == "reader":
            yield stack.enter_context(mmreplay.open(folder / "0", "r", seed=0))
        elif kind == "list mix":
            yield mmreplay.mix(stores)
        elif kind == "folder mix":
            yield stack.enter_context(mmreplay.mix(folder, sampler=SAMPLER, seed=0))
        else:
            yield stores[0]


@pytest.fixture(scope="module")
def names(source):
    """Keyword arguments that name these rows of the model."""
    ids, stores = np.empty(ROWS, int), np.empty(ROWS, object)
    for episode in source.episodes():
        batch = episode.get(fields="action")
        ids[batch.action], stores[batch.action] = batch.ids, episode.source

    def names(rows):
        return {"ids": ids[rows], "source": None if stores[0] is None else stores[rows].astype(int)}

    return names


def assert_rows(batch, expected, names):
    expected = stack(expected)
    numbers = expected.pop("ids")
    assert_same({name: getattr(batch, name) for name in expected}, expected)
    assert_same(batch.ids, np.where(numbers < 0, -1, names(numbers)["ids"]))
    firsts = numbers if batch.mask is None else numbers[:, 0]
    assert_same(batch.source, names(firsts)["source"])


def check(batch, model, names, view, length=None, cross_runs=False):
    """Checks every value of a batch, and returns the rows at which its own begin."""
    firsts = (batch.action if length is None else batch.action[:, 0]).tolist()
    if length is None:
        assert_rows(batch, [model.transition(i, **view) for i in firsts], names)
    else:
        assert_rows(batch, [model.steps(i, length, cross_runs, **view) for i in firsts], names)
    return firsts


def eligible(model, view, full_windows):
    rows = model.drawable(view.get("history"))
    return [i for i in rows if not full_windows or model.has_full_window(i, view.get("n_step", 1))]


@pytest.mark.parametrize("full_windows", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_transitions(source, model, names, view, full_windows):
    expected = eligible(model, view, full_windows)
    options = view | {"full_windows": full_windows}
    assert set(check(source.sample(40, **options), model, names, view)) <= set(expected)
    assert set(source.sample(4000, fields="action", **options).action) == set(expected)
    distinct = source.sample(30, replace=False, fields="action", **options).action
    assert len(set(distinct) & set(expected)) == 30
    assert check(source.get(**names(expected[::-1]), **view), model, names, view) == expected[::-1]
    passed = [i for batch in source.epochs(50, **options) for i in check(batch, model, names, view)]
    assert sorted(passed) == expected != passed


@pytest.mark.parametrize("full_windows", [False, True])
@pytest.mark.parametrize("view", VIEWS[1:3])
@pytest.mark.parametrize("chosen", SEQUENCES)
def test_sequences(source, model, names, chosen, view, full_windows):
    how = {"pad": False, "cross_runs": False, "stride": 1, "episode_starts": False} | chosen
    horizon = view.get("n_step", 1) * full_windows
    expected = model.starts(3, **how, history=view.get("history"), horizon=horizon)
    options = chosen | view | {"full_windows": full_windows}
    context = model, names, view, 3, how["cross_runs"]
    assert set(check(source.sample_sequences(6, 3, **options), *context)) <= set(expected)
    drawn = source.sample_sequences(4000, 3, fields="action", **options).action[:, 0]
    assert set(drawn) == set(expected)
    some = names(expected[:6])
    found = source.get_sequences(**some, length=3, cross_runs=how["cross_runs"], **view)
    assert check(found, *context) == expected[:6]
    batches = list(source.epochs(20, length=3, **options))
    assert sorted(i for batch in batches for i in batch.action[:, 0]) == expected
    check(batches[-1], *context)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_asynchronous_and_overlapping_draws_equal_the_plain_ones(
    source, model, names, view, overlap
):
    for seed, count in enumerate([1, 1, 2, 40]):
        options = view | {"rng": seed}
        single = source.sample_async(count, overlap=overlap, **options)
        sequences = source.sample_sequences_async(count, 3, overlap=overlap, **options)
        for pending, plain, length in (
            (sequences, source.sample_sequences(count, 3, **options), 3),
            (single, source.sample(count, **options), None),
        ):
            batch = pending.result()
            assert check(batch, model, names, view, length) == check(
                plain, model, names, view, length
            )
            assert_same((batch.weights, batch.probabilities), (plain.weights, plain.probabilities))
            assert pending.result() is batch
    check(next(source.epochs(2, overlap=overlap, **view)), model, names, view)


def test_a_seed_repeats_a_draw(source):
    for draw in (lambda rng: source.sample(20, rng=rng), lambda r: next(source.epochs(20, rng=r))):
        assert draw(1).action.tolist() == draw(1).action.tolist() != draw(2).action.tolist()


def test_draws_follow_the_priorities_and_weights_undo_them(source, model, names):
    batch = source.sample(20_000, beta=1, fields="action")
    rows = model.drawable()
    expected = priority_of(np.array(rows))
    if isinstance(source, ListMix):  # Each store has its share by size, whatever it can give.
        stores = names(rows)["source"]
        sizes = np.array([len(replay) for replay in source.replays])
        expected *= (sizes / np.bincount(stores, expected))[stores]
    counts = np.bincount(batch.action, minlength=ROWS)[rows]
    assert chisquare(counts, expected / expected.sum() * len(batch)).pvalue > 1e-4
    assert batch.weights == pytest.approx(1 / priority_of(batch.action))
    assert batch.probabilities == pytest.approx(priority_of(batch.action) / (2 * ROWS))


def test_priorities_go_to_their_rows(source, names):
    assert source.priorities(**names([5, 0, 3])).tolist() == [3, 1, 1]
    batch = source.get(**names([5, 0, 3]))
    source.update_priorities(batch, [2, 2, 3])
    assert source.priorities(**names([0, 3, 5])).tolist() == [2, 3, 2]
    source.update_priorities(batch, priority_of(batch.action))
    assert source.priorities().tolist() == priority_of(source.column("action")).tolist()


def test_fields_and_reward_transform(source):
    options = {"fields": ["action", "reward", "obs.screen"], "reward_transform": np.negative}
    for batch in (
        source.sample(9, **options),
        source.sample_sequences(9, 2, **options),
        next(source.epochs(9, **options)),
    ):
        assert (batch.reward == -(batch.action % 5)).all()
        assert (list(batch.obs), batch.next_obs, batch.extras) == (["screen"], None, None)


def test_hindsight(source, model):
    hindsight = mmreplay.Hindsight(lambda achieved, goal: (goal - achieved)[:, 1], "final", 1.0)
    batch = source.sample(60, hindsight=hindsight)
    assert batch.relabelled.all()
    for i, goal, reward in zip(batch.action, batch.obs["desired_goal"], batch.reward, strict=True):
        last = model.rows[model.run(i)[-1]]
        assert_same(goal, (last.next_obs or last.obs)["achieved_goal"])
        assert reward == goal[1] - model.rows[i].next_obs["achieved_goal"][1]


def test_passes_and_their_parts(source, model):
    def actions(**options):
        return [batch.action.tolist() for batch in source.epochs(16, fields="action", **options)]

    rows = model.drawable()
    shares = [i for k in range(3) for batch in actions(rng=0, part=(k, 3)) for i in batch]
    assert sorted(shares) == rows
    assert [len(batch) for batch in actions(passes=2, drop_last=True)] == [16] * (
        len(rows) // 16 * 2
    )
    assert actions(shuffle=False) == actions(shuffle=False)
    with pytest.raises(ValueError, match="length"):
        source.epochs(4, stride=2)


def test_a_pass_over_some_ids(source):
    if isinstance(source, mmreplay.Mix):
        with pytest.raises(ValueError, match="a list of ranges"):
            source.epochs(4, ids=range(3))
        (batch,) = source.epochs(9, ids=[range(1, 3), range(2)], shuffle=False)
        assert (batch.ids.tolist(), batch.source.tolist()) == ([1, 2, 0, 1], [0, 0, 1, 1])
    else:
        assert sorted(next(source.epochs(99, ids=range(2, 9))).ids) == list(range(2, 9))


def test_episodes_and_moving_along_them(source, model, names):
    found = source.episodes()
    runs = [episode.get().action.tolist() for episode in found]
    assert sorted(runs) == sorted(model.episodes())
    for episode, run in zip(found, runs, strict=True):
        assert (episode.first_id, episode.last_id) == tuple(names([run[0], run[-1]])["ids"])
        assert episode.total_reward == sum(i % 5 for i in run)
        assert episode.has_start == model.is_first(run[0])
    assert len(source.episodes(complete=True)) == 8
    rows = list(range(ROWS))
    left = [len(model.run(i)) - 1 - model.run(i).index(i) for i in rows]
    assert source.remaining(**names(rows)).tolist() == left
    after = [names([j])["ids"][0] if (j := model.after(i)) else -1 for i in rows]
    assert source.offset(**names(rows), k=1).tolist() == after


def test_columns(source, names):
    assert len(source) == ROWS and sorted(source.column("action")) == list(range(ROWS))
    assert_same(source.column("h"), -source.column("action"))
    assert_same(source.column("ids"), names(source.column("action"))["ids"])
    rows = np.array([[7, 2], [90, 7]])
    assert_same(source.column("obs.screen", **names(rows))[..., 0, :, :], FRAMES[rows // STREAMS])
    assert source.column("is_first", **names([0, 3, 4])).tolist() == [True, False, False]
    assert len(source.get(**names([]))) == 0


def test_what_cannot_work_says_why(source, names):
    is_mix = isinstance(source, mmreplay.Mix)
    with pytest.raises(ValueError, match="tell their store" if is_mix else "only a mix"):
        source.get([0], source=None if is_mix else 0)
    with pytest.raises(KeyError, match="not held"):
        source.get(**names([0]) | {"ids": [10_000]})
    with pytest.raises(KeyError, match="no field"):
        source.sample(1, fields="nothing")
    with pytest.raises(mmreplay.EmptyError):
        source.sample_sequences(1, 1000)


def test_export(source, model, tmp_path):
    def exported(name, **options):
        mmreplay.export_dataset(source, tmp_path / f"{name}.h5", **options)
        mmreplay.import_dataset(tmp_path / f"{name}.h5", tmp_path / name)
        return mmreplay.open(tmp_path / name, "r")

    copy = exported("all")
    assert sorted(e.get().action.tolist() for e in copy.episodes()) == sorted(model.episodes())
    batch = copy.get(np.argsort(copy.column("action")))
    expected = stack([model.transition(i) for i in range(ROWS)])
    expected.pop("ids")
    assert_same({name: getattr(batch, name) for name in expected}, expected)
    assert copy.priorities(batch.ids).tolist() == priority_of(batch.action).tolist()
    assert_same(exported("one", episodes=[5]).column("action"), source.episodes()[5].get().action)
    if isinstance(source, mmreplay.Mix):
        with pytest.raises(ValueError, match="select by `episodes`"):
            exported("some", ids=range(9))
    else:
        some = exported("some", ids=range(2, 9)).column("action")
        assert sorted(some) == sorted(source.column("action", range(2, 9)))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_torch_dataset(source, model, names, workers):
    from torch.utils.data import DataLoader

    from mmreplay.integrations.torch import ReplayDataset

    if hasattr(source, "shards"):
        with pytest.raises(TypeError, match="other nodes"):
            ReplayDataset(source, 8)
        return

    def loaded(**options):
        dataset = ReplayDataset(source, 8, seed=0, **options)
        dataset = pickle.loads(pickle.dumps(dataset)) if "length" in options else dataset
        batches = DataLoader(dataset, batch_size=None, num_workers=workers)
        return [mmreplay.batch.mapped(batch, np.asarray) for batch in batches]

    drawn = [check(batch, model, names, {}) for batch in loaded(batches=4)]
    assert len({tuple(rows) for rows in drawn}) == 4
    assert (
        sorted(i for b in loaded(epoch=True) for i in check(b, model, names, {}))
        == model.drawable()
    )
    starts = [
        i for batch in loaded(epoch=True, length=3) for i in check(batch, model, names, {}, 3)
    ]
    assert sorted(starts) == model.starts(3, False, False, 1, False, None)


def test_closing(source):
    """It comes last, since the other tests share the source."""
    with source:
        given = getattr(source, "replays", ())
    source.close()
    assert source.closed
    for call in (len, lambda s: s.sample(1), lambda s: s.episodes(), lambda s: s.column("action")):
        with pytest.raises(mmreplay.ClosedError):
            call(source)
    assert all(store.closed != store._table.is_writer for store in given)
