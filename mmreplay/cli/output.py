"""Printing, for people and for programs."""

from collections.abc import Iterable, Mapping

import click

from mmreplay.viewer import strict_json

Row = tuple[str, str]


def printable(text: str) -> str:
    """`text` on one line, with an escape in place of anything that a terminal could act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(rows: Iterable[Row]) -> None:
    """Labels and values in two columns. Both may hold a user's text."""
    escaped = [(printable(label), printable(value)) for label, value in rows]
    width = min(max(len(label) for label, _ in escaped), 32)
    click.echo("\n".join(f"{label:<{width}}  {value}".rstrip() for label, value in escaped))


def print_json(report: Mapping[str, object]) -> None:
    click.echo(strict_json.dumps(report, indent=2))


def size(count: float) -> str:
    """A number of bytes, in decimal units from 100 kB up."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:,.2f} {unit}"
    return f"{count / 1e3:.0f} kB" if count >= 1e5 else f"{count:,.0f} B"


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"
