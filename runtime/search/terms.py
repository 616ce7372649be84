"""Turns text into search terms. The index and the query go through the same steps, so any query is just text.

A *word* is a run of letters, digits and underscores. Its *terms* are the word as written (`getuserdetails`) and the
stems of its parts (`get`, `user`, `detail`). Scripts that are written without spaces give each character and each two
in a row. The index knows a term only by its *key*, a 32-bit hash.

Each word also has a *mark* of two bytes: a hash of 14 bits, and a bit for whether punctuation joins it to what comes
before, as in `main.py`. A text's marks, in order, tell whether it may have a phrase or a path without its being read.
"""

from __future__ import annotations

import re
import string
import unicodedata
import zlib
from collections.abc import Callable
from functools import cache
from itertools import pairwise

from foldline.runtime.log.content import clean
from foldline.runtime.patterns import regex

# Thai, Lao, Myanmar, Khmer, dingbats, kana, Han, Hangul and emoji, as the inside of a character class.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U0001f300-\U0001faff\U00020000-\U000323af"
)

MARK_BYTES = 2
JOINED = 1  # In a mark's first byte.
_MARK_HASH = 0x7FFE  # The rest of a mark. It leaves the top bit clear, so that no mark is a surrogate.

_LONGEST_WORD = 64  # A longer word is known by its start.
_SHORTEST_BLOB = 264  # No name or path has this many letters, digits, `+` and `/` in a row, so it is base64.

_WORDS = regex(  # Indic vowel signs are not `\w`.
    rf"[{UNSPACED}]++|(?:[^\W{UNSPACED}]++|[\u0900-\u0963\u0970-\u0dff]++)++"
)
_UNSPACED = regex(f"[{UNSPACED}]")
_PARTS = regex(r"\d+|[A-Z]+(?=[A-Z][a-z]{2})|[^\d_a-z]+[^\d_A-Z]*|[^\d_A-Z]+")  # 12, HTTP, Server, get
_FOREIGN = regex("[^\0-\x7f]{1,100}")  # Normalizing takes time quadratic in a run of combining marks.
_HEX = regex(r"[0-9a-f]*+")
_ACCENTS = regex("[\u0300-\u036f\u0591-\u05bd\u064b-\u0655\ufe0f]+")
_COLOURS = regex(r"\x1b\[[\d;]{0,20}m")
_ESCAPED = regex(r"\\u([0-9a-fA-F]{4})")
_AFTER_ESCAPE = regex(rb"\\[nrt]([\w\x80-\xff]+)")
_BLOB = regex(rb"(?<![\w+/])([A-Za-z0-9+/]{%d})[A-Za-z0-9+/]{%d,}+" % (_LONGEST_WORD, _SHORTEST_BLOB - _LONGEST_WORD))

# Tables for `bytes.translate`, which goes through a text some ten times as fast as a regular expression.
_ALPHANUMERIC = (string.ascii_letters + string.digits).encode()
_JOINTS = b"-./\\:@"
_PUNCTUATION_TO_SPACE_OR_DOT = bytes(
    byte if byte > 127 or byte in _ALPHANUMERIC + b"_" else ord("." if byte in _JOINTS else " ") for byte in range(256)
)
_BASE64_TO_ONE = bytes(byte in _ALPHANUMERIC + b"+/" for byte in range(256))


def _unescaped(text: str) -> str:
    """Without colour codes, and with JSON's `\\uXXXX` read as the character."""
    if "\x1b" in text:
        text = _COLOURS.sub("", text)
    return clean(_ESCAPED.sub(lambda escape: chr(int(escape[1], 16)), text)) if "\\" in text else text


def _unaccented(text: str) -> str:
    """Without accents, ligatures or full-width forms."""

    def plain(run: re.Match[str]) -> str:
        return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", run[0])))

    return text if text.isascii() else _FOREIGN.sub(plain, text)


def simplify(text: str) -> str:
    """The form in which a query is compared with a text: no case, accents, escapes or colour codes."""
    return _unaccented(_unescaped(text)).casefold()


def place_in(text: str, place: int) -> int:
    """About where in `text` the character at `place` in `simplify(text)` came from."""
    start, end = 0, len(text)
    while end - start > 1:
        middle = (start + end) // 2
        if place < (length := len(simplify(text[start:middle]))):
            end = middle
        else:
            start, place = middle, place - length
    return start


def _split(word: str) -> list[str]:
    return list(map(str.casefold, _PARTS.findall(word[:_LONGEST_WORD])))


def parts_of(word: str) -> list[str]:
    """`getUserIDs_v2` gives `get`, `user`, `ids`, `v` and `2`. A plural of four letters or more loses its `s`."""
    return [part.removesuffix("s") if len(part) > 3 else part for part in _split(word)]


def is_unspaced(word: str) -> bool:
    """Whether `word` is in a script that is written without spaces."""
    return not word.isascii() and _UNSPACED.match(word) is not None


def spellings(word: str) -> tuple[list[str], list[str]]:
    """What a text with `word` has as written, and the parts by which it is also known, not yet stemmed."""
    if is_unspaced(word):
        pairs = [first + second for first, second in pairwise(word)] or [word]
        return pairs, pairs
    whole = [word[:_LONGEST_WORD].casefold()]
    if (word.isalpha() and word[1:].islower()) or _HEX.fullmatch(word):
        return whole, whole
    parts = _split(word)
    is_random = len(parts) > max(3, len(word) / 2.5)  # An id or a hash, whose parts mean nothing.
    return whole, whole if is_random else parts


def key_of(term: str) -> int:
    """The number by which the index knows `term`."""
    return zlib.crc32(term.encode())


def _encoded(text: str) -> bytes:
    data = _unescaped(text).encode()
    return _BLOB.sub(rb"\1", data) if b"\1" * _SHORTEST_BLOB in data.translate(_BASE64_TO_ONE) else data


def _tokens(data: bytes) -> list[bytes]:
    """What lies between ASCII spaces and punctuation, after a dot if it is joined. An ASCII token is one word."""
    return data.translate(_PUNCTUATION_TO_SPACE_OR_DOT).replace(b".", b" .").split()


def _words_in(token: bytes) -> list[str]:
    text = token.decode().lstrip(".")
    return text.split() if text.isascii() else _WORDS.findall(_unaccented(text))


def words_of(text: str) -> list[str]:
    """The words of `text`, in order."""
    return [word for token in _tokens(_encoded(text)) for word in _words_in(token)]


def new_stemmer() -> Callable[[str], str]:
    """A function that gives `run` for `running` and `runs`. Only one thread may use it at a time."""
    from Stemmer import Stemmer  # type: ignore[import-not-found]

    # Porter's rules are frozen. Snowball's `english` changes between releases, which would spoil stored indexes.
    stem_word = Stemmer("porter", 0).stemWord
    return cache(lambda part: stem_word(part) if len(part) > 2 else part)  # Or `us` would be `u`.


def keys_of(token: bytes, stem: Callable[[str], str]) -> set[int]:
    """The keys of all the terms in a token."""
    terms: list[str] = []
    for word in _words_in(token):
        written, parts = spellings(word)
        terms += written
        terms += word if is_unspaced(word) else map(stem, parts)
    return set(map(key_of, set(terms)))


class Token(str):
    """One distinct token. As a string it is the marks of its words, so one `join` gives the marks of a whole text.

    Indexing spends most of its time going from tokens to their marks and their entries. With both here, each token
    of a text is looked up only once.
    """

    __slots__ = ("entries",)
    __hash__ = object.__hash__  # Different tokens may have the same marks.
    entries: list[int]


class Vocabulary(dict[bytes, Token]):
    """The tokens of some texts, each with the texts that have it. `size` is their total length in bytes."""

    size = 0

    def add(self, text: str, number: int = 0) -> bytes:
        """Note that the text with this `number` has its tokens, and give the marks of its words, in order."""
        data = _encoded(text)
        tokens = list(map(self.__getitem__, _tokens(data)))
        marks = "".join(tokens).encode("utf-16-le")
        if b"\\" in data:  # In `\name` the `n` may be an escape in JSON or part of a Windows path. Keep both readings.
            tokens += map(self.__getitem__, _AFTER_ESCAPE.findall(data))
        for token in set(tokens):
            token.entries.append(number)
        return marks

    def __missing__(self, spelling: bytes) -> Token:
        marks, joined = "", JOINED if spelling.startswith(b".") else 0
        for word in _words_in(spelling):
            # Without spaces a phrase may start at any character, so each has its own mark.
            for piece in word if is_unspaced(word) else [word[:_LONGEST_WORD].casefold()]:
                marks += chr(key_of(piece) & _MARK_HASH | joined)
                joined = 0
        token = self[spelling] = Token(marks)
        token.entries = []
        self.size += len(spelling)
        return token
