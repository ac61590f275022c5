import numpy as np
import pytest

import mmreplay


@pytest.fixture
def imported(path):
    """Imports a source, and spells its rows: obs>next, with ^ at a start and T or X at an end."""

    def spell(source, key=None, **options):
        summary = mmreplay.import_dataset(source, path, force=True, **options)
        spell.notes = "\n".join(summary.notes)
        spell.replay = replay = mmreplay.open(path, "r")
        b = replay.get(replay.ids)
        obs, after = (
            np.reshape(o if key is None else o[key], (len(b), -1))[:, 0]
            for o in (b.obs, b.next_obs)
        )
        rows = zip(
            replay.column("is_first"),
            obs,
            after,
            b.has_next_obs,
            b.terminated,
            b.truncated,
            strict=True,
        )
        return " ".join(
            f"{'^' * int(f)}{o:g}>{f'{n:g}' if known else '?'}{'T' * int(t)}{'X' * int(x)}"
            for f, o, n, known, t, x in rows
        )

    return spell


@pytest.fixture
def npz(tmp_path):
    def save(arrays, name="a.npz"):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save
