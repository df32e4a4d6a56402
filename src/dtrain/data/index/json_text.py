"""Parsing JSON that a person may have written."""

import json
from collections import Counter
from typing import Any

from dtrain.errors import UserError


def parse_json(text: str, name: str) -> Any:
    """The value in `text`, which messages call `name`. A repeated key is refused, since `json` would drop a value."""
    try:
        return _DECODER.decode(text.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{name} is not valid JSON: {error}. JSON has double quotes, and no comments or trailing commas."
        ) from None


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key[:200]!r} twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_as_object)
