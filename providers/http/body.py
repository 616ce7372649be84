"""A request's JSON, kept between requests so that each message is encoded once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

Json = dict[str, Any]

_BLOCK_BYTES = 128 * 1024  # httpx copies what is left of a block after each write, so one large block is slow to send.
_encode = msgspec.json.Encoder().encode


class Body:
    """An object that has the `fixed` fields, then a growing array under `key`, then fields that may change."""

    def __init__(self, dialect: object, fixed: Json, key: str) -> None:
        self.dialect = dialect  # All else that the encoding depends on.
        self.messages = 0  # How many of the request's messages the array stands for.
        self.carried: Json = {}  # Fields that those messages add to the request.
        self._blocks: list[bytes] = []
        self._open = bytearray(_encode({**fixed, key: []})[:-2])
        self._comma = b""

    def extend(self, items: Iterable[Any]) -> None:
        """Add all of `items`, or none if one of them cannot be encoded."""
        if not (added := memoryview(_encode(list(items)))[1:-1]):
            return
        self._open += self._comma
        self._comma = b","
        while len(added) >= (room := max(_BLOCK_BYTES - len(self._open), 0)):
            self._blocks.append(b"".join((self._open, added[:room])))
            self._open, added = bytearray(), added[room:]
        self._open += added

    def close(self, fields: Mapping[str, Any]) -> list[bytes]:
        """The whole body, in blocks. `fields` is not empty."""
        return [*self._blocks, b"".join((self._open, b"],", _encode(fields)[1:]))]
