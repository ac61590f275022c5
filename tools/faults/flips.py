"""Bit flips and truncations in every file: python -m tools.faults.flips --trials 10000"""

import argparse
import faulthandler
import random
import resource
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import mmreplay
from mmreplay.table import repair
from tools.faults import workload


def build(path: Path) -> None:
    with workload.small_segments(50), workload.open_writer(path, capacity=120) as replay:
        for _ in range(140):
            workload.step(replay)


def _trial(path: Path, repaired: Path | None) -> str:
    """Whatever is served is right, `verify` sees the damage, and it names exactly what is lost."""
    try:
        report = repair.verify(str(path))
    except mmreplay.Error:
        report = None
    assert report is None or report.faults, "verify saw nothing"
    if report and repaired:
        assert repair.repair(str(path), str(repaired)).lost == report.lost
        with mmreplay.open(repaired, "r") as replay:
            assert len(replay) == report.intact
            for i, original in enumerate(replay.column("action").tolist() if len(replay) else []):
                assert (replay.get([i]).next_obs[0] == workload.transition(original)[3]).all()
        shutil.rmtree(repaired)
    try:
        replay = mmreplay.open(path, "r")
    except mmreplay.Error:
        return "refused at open"
    lost = {i for ids in report.lost for i in ids}
    workload.check_rows(replay, [i for i in replay.ids if i not in lost])
    with suppress(mmreplay.DamageError):
        workload.check_updates(replay)
    for i in lost:
        try:
            replay.get([i])
        except mmreplay.DamageError:
            continue
        raise AssertionError(f"{i} is listed as lost, and was served")
    return "some rows refused" if lost else "all rows right"


def campaign(place: Path, trials: int, seed: int = 0) -> Counter[str]:
    rng, results, path = random.Random(seed), Counter[str](), place / "store"
    build(path)
    files = [file for file in sorted(path.iterdir()) if file.stat().st_size]
    for trial in range(trials):
        file = files[trial % len(files)]
        original = file.read_bytes()
        damaged, at = bytearray(original), rng.randrange(len(original))
        if rng.random() < 0.75:
            damaged[at] ^= 1 << rng.randrange(8)
        else:
            del damaged[at:]
        file.write_bytes(damaged)
        with mock.patch("os.fsync"):
            results[_trial(path, place / "repaired" if rng.random() < 0.05 else None)] += 1
        assert file.read_bytes() == damaged
        file.write_bytes(original)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    count = parser.parse_args().trials
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))  # a huge allocation fails the run
    faulthandler.dump_traceback_later(60 + count, exit=True)  # and so does a hang
    with tempfile.TemporaryDirectory() as folder:
        print(dict(campaign(Path(folder), count)))
