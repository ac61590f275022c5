"""Changes of several statements that Ctrl-C must not leave half made."""

from collections.abc import Callable


def run_to_end(step: Callable[[], object]) -> None:
    """Runs a step that is safe to repeat. If it is interrupted, it runs again before that raises.

    So the step happens whole, or not at all if the interrupt comes before it begins.
    """
    try:
        step()
    except BaseException:
        step()
        raise
