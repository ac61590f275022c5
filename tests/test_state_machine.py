"""Any sequence of calls gives what the naive model gives."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mmreplay
from mmreplay.storage import policy
from tests.model import Model
from tests.support import assert_same, stack
from tests.worlds import EVENTS, LAYOUTS, World

capacities = st.sampled_from([1, 2, 5, 13, 40, 100])
streams = st.sampled_from([0, 0, 1, 2, 4095])
events = st.sampled_from(EVENTS)
views = st.fixed_dictionaries(
    {
        "n_step": st.sampled_from([1, 1, 2, 3, 50]),
        "gamma": st.sampled_from([0.5, 1.0]),
        "history": st.sampled_from([None, None, 1, 2, 4]),
        "padding": st.sampled_from(["zero", "repeat"]),
    }
)


def assert_batch(batch, expected):
    expected = stack(expected)
    assert_same({name: getattr(batch, name) for name in expected}, expected)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path, self.patch, self.replay = self.folder / "store", pytest.MonkeyPatch(), None

    @initialize(
        layout=st.sampled_from(list(LAYOUTS)),
        capacity=capacities | st.none(),
        codec=st.sampled_from(["auto", "auto", "raw"]),
        segment_rows=st.sampled_from([1, 3, 10, 1000]),
        eager=st.booleans(),
    )
    def create(self, layout, capacity, codec, segment_rows, eager):
        self.patch.setattr(policy, "segment_goal", lambda *_: (segment_rows, 1))
        self.patch.setattr(policy, "should_flush", lambda *_: eager)
        self.patch.setattr("os.fsync", lambda _: None)
        self.world, self.model = World(layout), Model(capacity)
        self.replay = mmreplay.open(self.path, capacity=capacity, codec=codec, seed=0)
        self.reader = mmreplay.open(self.path, "r")

    def teardown(self):
        if self.replay is not None:
            self.replay.close()
        self.patch.undo()
        shutil.rmtree(self.folder)

    def batched(self, rows):
        """The arguments of add_batch or extend for these rows."""
        nexts = [row.obs if row.next_obs is None else row.next_obs for row in rows]
        fields = stack([tuple(row._replace(next_obs=0)[:6]) for row in rows])
        return (*fields[:3], stack(nexts), *fields[4:]), {
            "extras": stack([row.extras for row in rows]),
            "first": [row.first for row in rows],
            "has_next_obs": [row.next_obs is not None for row in rows],
        }

    @rule(steps=st.lists(st.tuples(streams, events), min_size=1, max_size=12))
    def add(self, steps):
        for stream, event in steps:
            row = self.world.row(stream, event)
            self.replay.add(*row[:6], stream=stream, extras=row.extras, first=row.first)
            self.model.add(row)

    @rule(steps=st.dictionaries(streams, st.tuples(events, st.booleans()), min_size=1))
    def add_batch(self, steps):
        rows = [self.world.row(stream, event) for stream, (event, _) in steps.items()]
        mask = [keep for _, keep in steps.values()]
        args, options = self.batched(rows)
        self.replay.add_batch(*args, streams=list(steps), mask=mask, **options)
        for row, keep in zip(rows, mask, strict=True):
            if keep:
                self.model.add(row)

    @rule(stream=streams, steps=st.lists(events, min_size=1, max_size=40))
    def extend(self, stream, steps):
        rows = [self.world.row(stream, event) for event in steps]
        args, options = self.batched(rows)
        self.replay.extend(*args, stream=stream, **options)
        for row in rows:
            self.model.add(row)

    @precondition(lambda self: self.model.rows)
    @rule(stream=streams)
    def refused_add(self, stream):
        row = self.model.rows[-1]
        with pytest.raises(mmreplay.Error):
            self.replay.add(*row[:6], stream=stream, extras={"state": np.zeros(3)})

    @rule(view=views)
    def commit_and_read_elsewhere(self, view):
        self.replay.commit()
        self.reader.refresh()
        assert self.reader.ids == self.model.ids
        self.check_get(self.reader, view)

    @rule(capacity=st.none() | capacities)
    def reopen(self, capacity):
        self.replay.close()
        self.replay = mmreplay.open(self.path, capacity=capacity)
        self.model.resize(capacity or self.model.capacity)

    @precondition(lambda self: len(self.model.rows) % 5 == 0)
    @rule()
    def clear(self):
        self.replay.clear()
        self.model.clear()

    @rule(view=views)
    def get(self, view):
        self.check_get(self.replay, view)

    def check_get(self, replay, view):
        whole = [i for i in self.model.ids if self.model.has_history(i, view["history"])]
        if whole:
            assert_batch(
                replay.get(whole, **view), [self.model.transition(i, **view) for i in whole]
            )
        for i in {self.model.start - 1, *self.model.ids, len(self.model.rows)} - set(whole):
            with pytest.raises(KeyError):
                replay.get([i], **view)

    @rule(view=views)
    def sample(self, view):
        drawable = self.model.drawable(view["history"])
        if not drawable:
            with pytest.raises(mmreplay.EmptyError):
                self.replay.sample(1, **view)
            return
        ids = self.replay.sample(30 * len(drawable), fields=(), **view).ids
        assert set(ids.tolist()) == set(drawable)
        batch = self.replay.sample(5, **view)
        assert_batch(batch, [self.model.transition(i, **view) for i in batch.ids.tolist()])

    @invariant()
    def holds_the_newest(self):
        assert self.replay.ids == self.model.ids
        assert (len(self.replay), self.replay.added) == (len(self.model.ids), len(self.model.rows))


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=150, stateful_step_count=25)
