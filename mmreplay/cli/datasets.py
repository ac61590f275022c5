"""`mmreplay export` and `mmreplay import`."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from mmreplay._util.values import MAX_ID
from mmreplay.cli.command import CommandError, examples, json_option
from mmreplay.cli.output import print_json, printable
from mmreplay.datasets import exporting, formats, importing
from mmreplay.datasets.core.summary import Summary
from mmreplay.errors import Error

_fraction = click.option(
    "--fraction", type=float, default=1.0, help="Keep this share of the episodes."
)
_seed = click.option("--seed", type=int, default=0, help="Chooses the episodes of --fraction.")
_force = click.option("--force", is_flag=True, help="Replace DEST if it exists.")


def _id_range(_context: click.Context, _option: click.Parameter, text: str | None) -> range | None:
    match = re.fullmatch(r"([0-9]*):([0-9]*)", text or "")
    if text is not None and not match:
        raise click.BadParameter("expected START:STOP")
    return match and range(int(match[1] or 0), int(match[2] or MAX_ID))


def _numbers(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> list[int] | None:
    if text is not None and not re.fullmatch(r"-?[0-9]+(,-?[0-9]+)*", text):
        raise click.BadParameter("expected numbers with commas between them")
    return None if text is None else [int(number) for number in text.split(",")]


def _fields(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str | list[str] | None]:
    if not all("=" in text for text in given):
        raise click.BadParameter("expected ROLE=KEY")
    joined: dict[str, str] = {}
    for role, keys in (text.split("=", 1) for text in given):
        joined[role] = f"{joined[role]},{keys}" if role in joined else keys
    return {role: keys.split(",") if "," in keys else keys or None for role, keys in joined.items()}


@contextmanager
def _in_flags() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise CommandError(_as_flags(getattr(error, "strerror", None) or str(error))) from error


def _as_flags(message: str) -> str:
    """Messages name options as Python does: in backticks, or first and before a colon."""
    flags = {option.name: option.opts[0] for option in click.get_current_context().command.params}

    def flag(match: re.Match[str]) -> str:
        found = flags.get(match[0].strip("`"), "")
        return found if found.startswith("--") else match[0]

    return re.sub(r"`\w+`|^\w+(?=: )", flag, message)


def _print(summary: Summary, as_json: bool) -> None:
    if as_json:
        print_json(dataclasses.asdict(summary))
        return
    click.echo(
        str(dataclasses.replace(summary, notes=[printable(_as_flags(n)) for n in summary.notes]))
    )


@click.command(
    epilog=examples(
        "export runs/pong pong.zarr", "export runs/pong pong-v0 --format minari --min-return 0"
    )
)
@click.argument("store")
@click.argument("dest")
@click.option(
    "--format", type=click.Choice(list(formats.writable())), help="By default, as the suffix tells."
)
@click.option("--ids", metavar="START:STOP", callback=_id_range, help="Only these ids.")
@click.option(
    "--episodes", metavar="I,J,...", callback=_numbers, help="Only these episodes, counted from 0."
)
@click.option("--min-return", type=float, help="Only episodes with at least this return.")
@_fraction
@_seed
@click.option(
    "--zarr-format",
    type=click.IntRange(2, 3),
    default=3,
    show_default=True,
    metavar="N",
    help="Give 2 for readers with zarr-python 2.",
)
@_force
@json_option
def export(store: str, dest: str, as_json: bool, **options: Any) -> None:
    """Write a store as a dataset.

    Exports the last commit of STORE, also while another process writes to it.
    """
    with _in_flags():
        _print(exporting.export_dataset(store, dest, **options), as_json)


@click.command(
    "import",
    epilog=examples(
        "import hopper.hdf5 runs/hopper",
        "import mine.npz runs/mine --field obs=X --max-episode-steps 200",
    ),
)
@click.argument("source")
@click.argument("dest")
@click.option(
    "--format", type=click.Choice(list(formats.readable())), help="By default, recognised."
)
@click.option(
    "--field",
    "fields",
    metavar="ROLE=KEY",
    multiple=True,
    callback=_fields,
    help="Which key of SOURCE is obs, action, reward and so on. May be repeated.",
)
@click.option(
    "--max-episode-steps", type=int, help="The time limit, where the file does not mark it."
)
@_fraction
@_seed
@click.option("--append", is_flag=True, help="Add to the store DEST if it exists.")
@_force
@json_option
def import_(source: str, dest: str, as_json: bool, **options: Any) -> None:
    """Make a store from a dataset.

    Prints what was read, what the format could not tell, and what was assumed.
    """
    with _in_flags():
        _print(importing.import_dataset(source, dest, **options), as_json)
