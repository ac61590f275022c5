"""Files that stand where data should be, because it was never fetched or its download failed."""

import os
import re

from mmreplay.errors import FormatError

ANNEX = "a git-annex pointer, without the data that it stands for; `git annex get` fetches that"
_STARTS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": (
        "a Git LFS pointer, without the data that it stands for; `git lfs pull` fetches that"
    ),
    rb"((\.\./)*\.git)?/annex/objects/": ANNEX,
    rb"outs:\s+- ": "a DVC pointer, without the data that it stands for; `dvc pull` fetches that",
    rb"(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype html|html|head|body)": (
        "an HTML page, as a failed download leaves in place of the data; download it again"
    ),
    rb"(<\?xml[^>]*>\s*)?<error>": (
        "an XML error page, as a failed download leaves in place of the data; download it again"
    ),
}


def is_in_annex(path: str) -> bool:
    """git-annex keeps a file as a link into its own folder, which dangles until it is fetched."""
    return "/annex/objects/" in os.path.realpath(path)


def require_content(path: str) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        what = ANNEX if is_in_annex(path) else f"a link to {os.readlink(path)!r}, which is missing"
        raise FormatError(f"{path} is {what}")
    if not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        start = file.read(1024).removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, what in _STARTS.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise FormatError(f"{path} is {what}")
