"""Counts tokens offline, with the `o200k_base` vocabulary that ships in this package."""

from __future__ import annotations

import functools
import itertools
import zlib
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    import tiktoken

_SLICE = 16_384  # tiktoken overflows its stack on a very long run of one character.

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
    from importlib import resources

    packed = resources.files(__package__).joinpath("vocabulary/o200k_base.msgpack.zlib").read_bytes()
    return msgspec.msgpack.decode(zlib.decompress(packed), type=list[bytes])


@functools.cache
def _encoding() -> tiktoken.Encoding:
    import tiktoken

    ranks = dict(zip(vocabulary(), itertools.count()))
    encoding = tiktoken.Encoding("o200k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # The encoder has made its own copy, and this one takes 25 MB.
    return encoding


def count_tokens(text: str) -> int:
    """The first call builds the tokenizer, which takes about a sixth of a second."""
    return sum(len(_encoding().encode_ordinary(text[at : at + _SLICE])) for at in range(0, len(text), _SLICE))


def count_bytes(text: str) -> int:
    """An upper bound on `count_tokens` that needs no tokenizer."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def fitting_length(text: str, tokens: int) -> int:
    """The length of a prefix of `text` that takes at most `tokens`, and not far fewer."""
    length = min(len(text), max(tokens, 0) * 8)
    while count_bytes(text[:length]) > tokens and length and (used := count_tokens(text[:length])) > tokens:
        length = length * tokens * 49 // (used * 50)
    return length


def is_loaded() -> bool:
    return _encoding.cache_info().currsize > 0
