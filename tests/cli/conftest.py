"""Ways to run the command line, and to see that a store was left alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from mmreplay.cli import main

HERE = Path(__file__).parent


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def cli(monkeypatch):
    """Runs a command in this process, and checks its exit status."""
    monkeypatch.syspath_prepend(HERE)

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def refusal(cli):
    """Runs a command that must fail with one line, and returns the line."""

    def run(*arguments):
        result = cli(*arguments, status=1)
        (line,) = result.stderr.splitlines()
        assert line.startswith("Error: ")
        assert result.stdout == ""
        return line

    return run


@pytest.fixture
def spawn():
    """Starts a command as a child process. Modules in `without` cannot be imported there."""
    children = []

    def start(*arguments, without=(), **options):
        launch = ["-m", "mmreplay"]
        if without:
            block = f"import sys; sys.modules.update(dict.fromkeys({without!r}))"
            launch = ["-c", f"{block}; from mmreplay.cli import main; main()"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        env = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
        command = [sys.executable, *launch, *map(str, arguments)]
        children.append(subprocess.Popen(command, env=env, text=True, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def contents():
    """The bytes and modification time of every file in a folder."""
    return lambda folder: {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.iterdir()}
