"""Where episodes start among a file's rows, and whether those are in the order of time at all.

A *break* is a row without an end flag whose next_obs is not the obs of the row after it. To take
that next row for an episode's start would pad its history with zeros that the agent never saw.
"""

import numpy as np

from mmreplay._util.values import Array
from mmreplay.datasets.blocks import CUT, FOLLOWS, START, Job

# An episode that ends after one step without a flag is rare, unless rows are missing or mixed.
_MAX_SHARE_OF_LONE_ROWS = 0.05


def firsts_after(ends: Array, starts_episode: bool) -> Array:
    """`Block.first` for rows of which `ends` marks the last of each episode."""
    first = np.full(len(ends), FOLLOWS, np.int8)
    first[1:][ends[:-1]] = START
    first[:1] = START if starts_episode else CUT
    return first


def mark_breaks(job: Job, first: Array, breaks: Array, may_start_episodes: bool) -> None:
    """Changes `first`, which knows only of the flags, to say what the breaks show."""
    count = np.count_nonzero(breaks)
    if not count:
        return
    after_break = np.append(False, breaks[:-1])
    lone_rows = np.count_nonzero(breaks & after_break)
    if count > 1 and 2 * count > np.count_nonzero(first == FOLLOWS):
        first[:] = CUT  # the few rows that seem to go on from the last may do so by chance
        job.note(
            "The rows are not in the order of time: most have an obs that is not the next_obs "
            "before it, as when transitions are shuffled or several environments take turns. "
            "Each is stored by itself, as a piece of an episode whose start is unknown. So n-step "
            "windows have one step, and there are no histories or sequences to sample."
        )
    elif lone_rows > _MAX_SHARE_OF_LONE_ROWS * count:
        first[after_break | (first == START)] = CUT
        job.note(
            "Many rows have an obs that is not the next_obs before it, as when some were dropped "
            "or shuffled. Each unbroken stretch is stored as a piece of an episode whose start "
            "is unknown, so its first rows have no history."
        )
    elif may_start_episodes:
        first[after_break] = START
        job.note(
            "An episode is taken to start wherever obs is not the next_obs before it, although "
            "no flag ends the episode there."
        )
    else:
        first[after_break] = CUT
        job.note(
            "In places, obs is not the next_obs before it although no episode ends there. What "
            "follows is stored as a piece of an episode whose start is unknown, so its first rows "
            "have no history."
        )
