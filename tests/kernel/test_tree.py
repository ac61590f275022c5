"""The priority tree against plain sums."""

import numpy as np
import pytest

from mmreplay import kernel

EDGES = np.array([0.0, np.nextafter(1, 0), 1.0])


def tree_of(priorities, alpha=1.0, epsilon=0.0, first=0):
    tree, ids = kernel.Tree(), np.arange(first, first + len(priorities))
    tree.configure(alpha, epsilon, ranked=False)
    tree.cover(first, first + len(priorities), 1.0)
    tree.set(ids, np.float32(priorities), mark=False)
    return tree, ids


def test_sums_do_not_drift_and_massless_ids_are_never_found():
    tree, ids = tree_of([1, 1, 1])
    for i in range(1000):
        tree.set(ids[:1], np.float32([1e18 if i % 2 else 1e-8]), mark=False)
        tree.total()
    tree.set(ids, np.float32([1, 0, 3]), mark=False)
    assert (tree.total(), tree.least()) == (4, 1)
    assert tree.find(np.array([*EDGES, 0.2499, 0.25])).tolist() == [0, 2, 2, 0, 2]


@pytest.mark.parametrize("alpha", [0.0, 0.01, 0.6, 1.0, 2.5, 6.0])
def test_masses_are_powers_over_the_whole_float32_range(alpha):
    priorities = np.float32([0, *10 ** np.random.default_rng(0).uniform(-45, 38.5, 5000)])
    tree, ids = tree_of(priorities, alpha)
    np.testing.assert_allclose(tree.masses(ids), priorities.astype(float) ** alpha, rtol=1e-8)


@pytest.mark.parametrize("ranked", [False, True])
@pytest.mark.parametrize("first", [0, 2**31 - 9000, 2**40])
def test_a_sliding_range_answers_like_an_array_and_like_a_fresh_tree(first, ranked):
    rng, tree, start = np.random.default_rng(0), kernel.Tree(), first
    tree.configure(0.7, 0.0, ranked=ranked)
    held = np.zeros(0, np.float32)
    for _ in range(60):
        added = rng.choice([1, 100, 4096, 9000])
        dropped = min(rng.choice([0, 0, 7, 5000, 30_000]), len(held) + added - 1)
        held, start = np.append(held, np.full(added, 2, np.float32))[dropped:], start + dropped
        tree.cover(start, start + len(held), 2.0)
        places = rng.permutation(len(held))[1:300]
        held[places] = rng.exponential(size=len(places)) * (rng.random(len(places)) < 0.8)
        tree.set(places + start, held[places], mark=False)
        if ranked:
            buckets, counts = tree.buckets()
            nth = np.concatenate([np.arange(count) for count in counts])[::37].copy()
            order = np.argsort(-(held.view(np.int32) >> 16), kind="stable")[::37]
            assert (tree.members(buckets.repeat(counts)[::37].copy(), nth) == order + start).all()
            continue
        masses, fractions = held.astype(float) ** 0.7, np.append(rng.random(200), EDGES)
        assert tree.total() == pytest.approx(masses.sum())
        assert tree.least() == pytest.approx(masses[masses > 0].min())
        found, ends = tree.find(fractions) - start, np.cumsum(masses) / masses.sum()
        assert (masses[found] > 0).all()
        assert (ends[found] >= fractions - 1e-7).all()
        assert (ends[found] - masses[found] / masses.sum() <= fractions + 1e-7).all()
        fresh = tree_of(held, 0.7, first=start)[0]
        assert fresh.total() == tree.total() and (fresh.find(fractions) == found + start).all()
