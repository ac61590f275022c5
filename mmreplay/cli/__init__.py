"""The command line. A command is one module, and one entry in the list below."""

import click

from mmreplay import __version__
from mmreplay.cli import bench, damage, datasets, info, record, render, snapshot, view
from mmreplay.cli.command import Program, examples

_COMMANDS = [
    record.record,
    info.info,
    view.view,
    render.render,
    bench.bench,
    datasets.export,
    datasets.import_,
    snapshot.snapshot,
    damage.verify,
    damage.repair,
]


@click.group(
    cls=Program,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "record ALE/Pong-v5 runs/pong --steps 100000",
        "info runs/pong",
        "view runs/pong",
    ),
)
@click.version_option(__version__, prog_name="mmreplay", message="%(prog)s %(version)s")
def main() -> None:
    """Record, inspect, measure and look after experience replay stores."""
