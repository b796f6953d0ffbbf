"""Keeping users' text inert in a terminal."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    print(f"warning: {plain(message)}", file=sys.stderr)
