"""The `o200k_base` tokenizer, which is built when this module is imported.

That takes 100 MB for a moment, and many threads may want it at once. Python lets only one of them run an import.
"""

from __future__ import annotations

import itertools
import zlib
from importlib import resources

import msgspec
import tiktoken

# How o200k_base splits text before it merges bytes. The vocabulary has no meaning without it.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def vocabulary() -> list[bytes]:
    """The tokens, in order of rank. They are packed to be quick to load, as a MessagePack array under zlib."""
    packed = resources.files(__package__).joinpath("vocabulary/o200k_base.msgpack.zlib").read_bytes()
    return msgspec.msgpack.decode(zlib.decompress(packed), type=list[bytes])


def _build() -> tiktoken.Encoding:
    ranks = dict(zip(vocabulary(), itertools.count()))
    encoding = tiktoken.Encoding("o200k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # The encoder has made its own copy, and this one takes 25 MB.
    return encoding


ENCODING = _build()
