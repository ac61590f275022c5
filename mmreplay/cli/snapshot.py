"""`mmreplay snapshot`: an independent copy of the last commit."""

import click

import mmreplay
from mmreplay.cli.command import examples, json_option
from mmreplay.cli.output import print_json, printable


@click.command(epilog=examples("snapshot runs/pong backups/pong-1"))
@click.argument("store")
@click.argument("dest")
@json_option
def snapshot(store: str, dest: str, as_json: bool) -> None:
    """Copy a store as of its last commit.

    DEST becomes a full store of its own, whole or not at all. Another process may be writing to
    STORE. On one file system, most files are shared by hard link and take no new space.
    """
    with mmreplay.open(store, "r") as replay:
        replay.snapshot(dest)
        if as_json:
            print_json({"path": dest, "transitions": len(replay), "added": replay.added})
        else:
            click.echo(f"{printable(dest)} holds {len(replay):,} transitions.")
