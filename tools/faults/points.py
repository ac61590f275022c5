"""Runs a function at one chosen point of a call, as a signal handler might be run there.

A point is a line, an entry to a function, a return from one, or a return from a built-in. Those of
the package count, and those of `contextlib`, through which its `with` blocks go.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import mmreplay

_WATCHED = os.path.dirname(mmreplay.__file__) + os.sep, contextlib.__file__
_EVENTS = {"line", "call", "return", "c_return"}
_DESTRUCTORS = {"__del__", "exit_process"}


def _is_in_a_destructor(frame: FrameType | None) -> bool:
    """Python prints an exception that is raised there, and goes on."""
    while frame is not None:
        if frame.f_code.co_name in _DESTRUCTORS:
            return True
        frame = frame.f_back
    return False


class Point:
    """The `number`-th point of a call. `place` says where that was, once it has been reached."""

    def __init__(self, number: int, handler: Callable[[], object]) -> None:
        self._number = number
        self._handler = handler
        self.passed: list[tuple[str, str, int]] = []
        self.place: str | None = None

    def run(self, call: Callable[[], Any]) -> Any:
        sys.settrace(self._trace)
        sys.setprofile(self._profile)
        try:
            return call()
        finally:
            sys.setprofile(None)
            sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if not frame.f_code.co_filename.startswith(_WATCHED):
            return None
        if event == "line":
            self._pass(frame, event)
        return self._trace

    def _profile(self, frame: FrameType, event: str, returned: object) -> None:
        del returned  # A real handler has no hold on it.
        if event in _EVENTS and frame.f_code.co_filename.startswith(_WATCHED):
            self._pass(frame, event)

    def _pass(self, frame: FrameType, event: str) -> None:
        if self.place is not None:
            return
        self.passed.append((event, frame.f_code.co_filename, frame.f_lineno))
        if len(self.passed) > self._number and not _is_in_a_destructor(frame):
            self.place = "{} at {}:{}".format(*self.passed[-1])
            self._handler()


def points_of(call: Callable[[], Any], *, every_pass: bool) -> list[int]:
    """The numbers of a call's points. By default, a loop counts at its first and last pass."""
    never = Point(sys.maxsize, lambda: None)
    never.run(call)
    numbered = list(enumerate(never.passed))
    last = {place: number for number, place in numbered}
    first = {place: number for number, place in reversed(numbered)}
    return list(range(len(numbered))) if every_pass else sorted({*first.values(), *last.values()})
