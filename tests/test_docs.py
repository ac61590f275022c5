"""The examples of the manual run, page by page, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run_and_their_assertions_hold(page, tmp_path):
    source = "\n".join(examples(page))
    assert "assert" in source
    env = os.environ | {"PYTHONPATH": str(ROOT), "RAY_ADDRESS": "local"}
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, env=env, check=True, timeout=200)


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for file, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / file if file else page).read_text(errors="replace")
            titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert heading in ["", *(title.lower().replace(" ", "-") for title in titles)], page
