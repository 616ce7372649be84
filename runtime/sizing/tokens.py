"""Counts tokens offline, with the `o200k_base` vocabulary that ships in this package."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tiktoken

_SLICE = 16_384  # tiktoken overflows its stack on a very long run of one character.


@functools.cache
def _encoding() -> tiktoken.Encoding:
    from .tokenizer import ENCODING

    return ENCODING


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
