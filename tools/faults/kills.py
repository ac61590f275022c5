"""kill -9 of a wrapping, snapshotting writer: python -m tools.faults.kills --kills 1000"""

import argparse
import os
import random
import shutil
import signal
import time
import traceback
from pathlib import Path

from tools.bench.measure import scratch
from tools.faults import workload


def _write_until_killed(folder: Path, pipe: int, rng: random.Random) -> None:
    """Reports each commit and snapshot after it has returned."""
    with workload.open_writer(folder / "store", commit_every=0.004) as replay:
        if rng.random() < 0.2 and not os.fork():  # a child that outlives the writer
            os.close(pipe)
            time.sleep(0.5)
            os._exit(0)
        while True:
            workload.step(replay)
            if rng.random() < 0.05:
                replay.commit()
                os.write(pipe, f"commit {replay.added}\n".encode())
            elif rng.random() < 0.02:
                replay.snapshot(folder / f"snapshot-{replay.added}")
                os.write(pipe, f"snapshot {replay.added}\n".encode())


def _kill_once(folder: Path, rng: random.Random) -> list[tuple[str, int]]:
    reading, writing = os.pipe()
    seed, child = rng.random(), os.fork()
    if not child:
        try:
            _write_until_killed(folder, writing, random.Random(seed))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    time.sleep(rng.uniform(0, 0.12))
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, "writer failed"
    with os.fdopen(reading) as reports:
        return [(line.split()[0], int(line.split()[1])) for line in reports]


def campaign(folder: Path, kills: int, seed: int = 0) -> dict[str, int]:
    rng, added, snapshots = random.Random(seed), 0, 0
    with workload.small_segments():
        workload.open_writer(folder / "store").close()
        for _ in range(kills):
            reports = _kill_once(folder, rng)
            promised = max([added, *(count for _, count in reports)])
            added = workload.check_store(folder / "store")
            assert added >= promised, f"{promised} rows were committed, and {added} are left"
            found = {int(path.name.split("-")[1]): path for path in folder.glob("snapshot-*")}
            assert set(found) >= {count for kind, count in reports if kind == "snapshot"}
            for count, path in found.items():
                assert workload.check_store(path) == count
                shutil.rmtree(path)
            snapshots += len(found)
        workload.check_resumes(folder / "store")
    return {"kills": kills, "transitions": added, "snapshots": snapshots}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    with scratch() as place:
        print(campaign(place, parser.parse_args().kills))
