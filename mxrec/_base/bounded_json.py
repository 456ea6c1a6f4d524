"""JSON from a file that may be anything."""

import json
from typing import Any


def loads(text: bytes, most_containers: int, most_values: int) -> Any:
    """Raises ValueError past either limit, before Python spends up to 30 times the text's bytes.

    Brackets and commas inside strings count too.
    """
    if text.count(b"[") + text.count(b"{") > most_containers:
        raise TooLarge(f"it has more than the limit of {most_containers:,} lists and objects")
    if text.count(b",") > most_values:
        raise TooLarge(f"it has more than the limit of {most_values:,} values")
    return json.loads(text)


class TooLarge(ValueError):
    pass
