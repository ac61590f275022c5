"""JSON that any parser reads: for the page, and for commands given `--json`."""

import json


def dumps(value: object, indent: int | None = None) -> str:
    """ASCII, with null in place of NaN and the infinities."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)
