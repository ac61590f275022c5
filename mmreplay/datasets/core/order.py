"""Where episodes start among a file's rows, and whether those are in the order of time at all.

A *break* is a row without an end flag whose next_obs is not the obs of the row after it. To take
that next row for an episode's start would pad its history with zeros that the agent never saw.
"""

import numpy as np

from mmreplay._util.values import Array
from mmreplay.datasets.core.job import Job
from mmreplay.transitions import Boundary

# An episode that ends after one step without a flag is rare, unless rows are missing or mixed.
_MAX_SHARE_OF_LONE_ROWS = 0.05


def boundaries_after(ends: Array, starts_episode: bool) -> Array:
    """The boundaries of rows of which `ends` marks the last of each episode."""
    boundaries = np.full(len(ends), Boundary.UNKNOWN, np.int8)
    boundaries[1:][ends[:-1]] = Boundary.EPISODE_START
    boundaries[:1] = Boundary.EPISODE_START if starts_episode else Boundary.MID_EPISODE_START
    return boundaries


def mark_breaks(job: Job, boundaries: Array, breaks: Array, may_start_episodes: bool) -> None:
    """Changes `boundaries`, which know only of the flags, to say what the breaks show."""
    count = np.count_nonzero(breaks)
    if not count:
        return
    after_break = np.append(False, breaks[:-1])
    lone_rows = np.count_nonzero(breaks & after_break)
    if count > 1 and 2 * count > np.count_nonzero(boundaries == Boundary.UNKNOWN):
        boundaries[:] = (
            Boundary.MID_EPISODE_START
        )  # the few rows that seem to go on from the last may do so by chance
        job.note(
            "The rows are not in the order of time: most have an obs that is not the next_obs "
            "before it, as when transitions are shuffled or several environments take turns. "
            "Each is stored by itself, as a piece of an episode whose start is unknown. So n-step "
            "windows have one step, and there are no histories or sequences to sample."
        )
    elif lone_rows > _MAX_SHARE_OF_LONE_ROWS * count:
        boundaries[after_break | (boundaries == Boundary.EPISODE_START)] = (
            Boundary.MID_EPISODE_START
        )
        job.note(
            "Many rows have an obs that is not the next_obs before it, as when some were dropped "
            "or shuffled. Each unbroken stretch is stored as a piece of an episode whose start "
            "is unknown, so its first rows have no history."
        )
    elif may_start_episodes:
        boundaries[after_break] = Boundary.EPISODE_START
        job.note(
            "An episode is taken to start wherever obs is not the next_obs before it, although "
            "no flag ends the episode there."
        )
    else:
        boundaries[after_break] = Boundary.MID_EPISODE_START
        job.note(
            "In places, obs is not the next_obs before it although no episode ends there. What "
            "follows is stored as a piece of an episode whose start is unknown, so its first rows "
            "have no history."
        )
