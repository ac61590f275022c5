"""`mmreplay render`: an episode as an image file."""

import math
import os

import click

import mmreplay
from mmreplay._util.progress import progress
from mmreplay._util.staging import workspace
from mmreplay.cli.command import CommandError, examples, json_option
from mmreplay.cli.output import print_json, printable
from mmreplay.sampling.runs import ids_of, runs_of
from mmreplay.viewer import rendering
from mmreplay.viewer.cameras import cameras

_MOST_FRAMES = {".gif": 3000, ".png": 100}


@click.command(
    epilog=examples(
        "render runs/pong --episode 0 pong.gif",
        "render runs/robot --episode -1 sheet.png --field wrist --frames 36",
    )
)
@click.argument("store")
@click.argument("out")
@click.option(
    "--episode",
    type=int,
    default=0,
    show_default=True,
    metavar="N",
    help="Its place among those held, as `view` shows it; -1 is the newest.",
)
@click.option("--field", "fields", multiple=True, metavar="NAME", help="A camera. Left out: all.")
@click.option(
    "--frames",
    type=click.IntRange(min=1),
    metavar="N",
    help="At most N, evenly spaced. Left out: 3000 in a GIF and 100 in a sheet.",
)
@click.option(
    "--scale", type=click.IntRange(1, 64), default=1, metavar="K", help="Enlarge K times."
)
@click.option(
    "--fps",
    type=click.FloatRange(0.1, 50),
    default=15,
    show_default=True,
    metavar="F",
    help="Frames per second, in a GIF.",
)
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
@json_option
def render(
    store: str,
    out: str,
    episode: int,
    fields: tuple[str, ...],
    frames: int | None,
    scale: int,
    fps: float,
    force: bool,
    as_json: bool,
) -> None:
    """Draw an episode as a GIF or a PNG sheet.

    The suffix of OUT tells which. Each picture is the newest frame of an observation, with the
    cameras side by side, and the last is the episode's final observation.
    """
    if math.isnan(fps):  # which no range excludes
        raise click.BadParameter("nan is not a rate.", param_hint="'--fps'")
    suffix = os.path.splitext(out)[1].lower()
    if suffix not in _MOST_FRAMES:
        raise CommandError(f"{out}: expected a name that ends in .gif or .png")
    if os.path.isdir(out):
        raise CommandError(f"{out} is a folder; choose another name")
    if os.path.lexists(out) and not force:
        raise CommandError(f"{out} already exists; pass --force to replace it")
    with mmreplay.open(store, "r") as replay:
        with progress(len(replay), "finding episodes", " transitions") as advance:
            runs = replay._table.read(runs_of, None, advance)
        count = len(runs["first"]) if runs else 0
        if runs is None or not -count <= episode < count:
            raise CommandError(f"{store} holds {count:,} episodes, so there is no number {episode}")
        ids = replay._table.read(ids_of, runs["first"][episode])
        names = cameras(replay, fields)
        images = rendering.film(replay, ids, names, frames or _MOST_FRAMES[suffix], scale)
    with workspace(os.path.abspath(out)) as stage:
        with open(f"{stage.folder}/new", "wb") as file:
            if suffix == ".gif":
                rendering.save_gif(images, file, fps)
            else:
                rendering.save_sheet(images, file)
        os.replace(file.name, out)
    if as_json:
        print_json(
            {"path": out, "episode": episode % count, "steps": len(ids), "frames": len(images)}
        )
    else:
        click.echo(f"{printable(out)} has {len(images):,} frames of {len(ids):,} steps.")
