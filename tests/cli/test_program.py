import os

import pytest

import mmreplay
from mmreplay.cli import main


def test_version(cli):
    assert cli("--version").stdout == f"mmreplay {mmreplay.__version__}\n"


@pytest.mark.parametrize("name", main.commands)
def test_help_has_examples(cli, name):
    assert f"mmreplay {name} " in cli(name, "--help").stdout.partition("Examples:")[2]


@pytest.mark.parametrize("name", ["info", "bench"])
def test_a_missing_store(refusal, store, name):
    assert str(store) in refusal(name, store)
    assert not store.exists()


@pytest.mark.parametrize("command", [["info"], ["bench"], ["record", "--steps=1", "CartPole-v1"]])
def test_a_path_that_holds_something_else(refusal, contents, tmp_path, command):
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for path in tmp_path, tmp_path / "notes.txt":
        assert str(path) in refusal(*command, path)
    assert contents(tmp_path) == before


def test_a_closed_pipe_is_quiet(spawn, store):
    mmreplay.open(store).close()
    reading, writing = os.pipe()
    os.close(reading)
    child = spawn("info", store, stdout=writing, without=("gymnasium", "ale_py"))
    os.close(writing)
    assert child.communicate(timeout=60)[1] == ""


@pytest.mark.parametrize(
    "arguments", ["--what", "what", "info", "view x --port=a", "render x y.gif --fps=nan"]
)
def test_a_wrong_call_gets_one_line(cli, arguments):
    (line,) = cli(*arguments.split(), status=2).stderr.splitlines()
    assert line.startswith("Error: ")
    assert line.endswith(" --help`)")


def test_errors_name_options_as_they_are_typed(cli, refusal, store, tmp_path):
    cli("record", "CartPole-v1", store, "--steps", 20)
    assert refusal("export", store, tmp_path / "a.what").startswith("Error: --format: ")
    cli("export", store, tmp_path / "a.h5")
    assert "pass --force" in refusal("export", store, tmp_path / "a.h5")
    line = refusal("import", tmp_path / "a.h5", tmp_path / "new", "--max-episode-steps", 5)
    assert line.startswith("Error: --max-episode-steps: ")


def test_a_command_loads_only_what_it_needs(spawn, store):
    assert spawn("--version", without=("numpy",)).wait(60) == 0
    mmreplay.open(store).close()
    child = spawn("view", store, "--port", 0, without=("mmreplay.datasets", "PIL"))
    assert child.stdout.readline().startswith("Serving")
