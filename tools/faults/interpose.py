"""Sees, and can fail, each call by which mmreplay changes the file system."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

CALLS = ("open", "pwrite", "fsync", "rename", "link", "unlink", "mkdir", "rmdir")


@contextmanager
def interposed(handler: Callable[..., Any]) -> Iterator[None]:
    """Routes each call through `handler(name, real function, *arguments)`."""
    with ExitStack() as stack:
        for name in CALLS:
            stack.enter_context(
                mock.patch.object(os, name, partial(handler, name, getattr(os, name)))
            )
        yield
