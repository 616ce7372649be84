"""Turns text into search terms. The index and the query go through the same steps, so any query is just text.

A text's keys are its words (`getuserdetails`), their parts (`get`, `user`, `detail`), and each two words that
punctuation joins (`src.main`, `main.py`), which make a path or an id rare although its words are common. Scripts
that are written without spaces give each character and each two in a row. A key is its own term, except that pairs
share a fixed number of terms: there are too many to keep apart, and they only narrow what their halves have found.
"""

from __future__ import annotations

import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from itertools import pairwise

from foldline.runtime.log.content import clean

# Thai, Lao, Myanmar, Khmer, dingbats, kana, Han, Hangul and emoji, as the inside of a character class.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U0001f300-\U0001faff\U00020000-\U000323af"
)

_LONGEST = 64  # A longer word is known by its start.
_PAIR_TERMS = 4096
_SLICE = 100_000  # A regular expression holds the interpreter's lock, so no call gets more characters than this.

_WORD = rf"(?:[^\W{UNSPACED}]++|[\u0900-\u0963\u0970-\u0dff]++)++"  # Indic vowel signs are not `\w`.
_JOINT = r"[-./\\:@]"
_RUNS = re.compile(rf"[{UNSPACED}]++|{_WORD}(?:{_JOINT}{{1,3}}{_WORD})*+")
_UNSPACED = re.compile(f"[{UNSPACED}]")
_CHARACTERS = re.compile(f"[{UNSPACED}]{{2}}")
_JOINTS = re.compile(f"{_JOINT}+")
_SEAMS = re.compile(r"_+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=\d)(?=\D)|(?<=\D)(?=\d)")
_FOREIGN = re.compile("[^\0-\x7f]{1,100}")  # Normalizing takes time quadratic in a run of combining marks.
_BASE64 = re.compile(r"(?<![\w+/])([A-Za-z0-9+/]{64})[A-Za-z0-9+/]{200,}+")
_HEX = re.compile(r"[0-9a-f]*+")
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u0655\ufe0f]+")
_COLOURS = re.compile(r"\x1b\[[\d;]{0,20}m")
_ESCAPED = re.compile(r"\\u([0-9a-fA-F]{4})")
_AFTER_ESCAPE = re.compile(r"\\[nrt](?=([^\s\\]{1,200}))")


def _unadorned(text: str) -> str:
    """Without colour codes, accents or full-width forms, and with JSON's `\\uXXXX` read as the character."""
    text = clean(_ESCAPED.sub(lambda escape: chr(int(escape[1], 16)), _COLOURS.sub("", text)))
    return text if text.isascii() else _FOREIGN.sub(_without_accents, text)


def _without_accents(run: re.Match[str]) -> str:
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", run[0])))


def _slices(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _SLICE
        if end < len(text):
            end = max(text.rfind(mark, end - _SLICE // 2, end) for mark in ' \n",。') + 1 or end
        yield text[start:end]
        start = end


def simplify(text: str) -> str:
    """The form in which a query is compared with a text."""
    return "".join([_unadorned(piece).casefold() for piece in _slices(text)])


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


def parts_of(word: str) -> list[str]:
    """`getUserIDs_v2` gives `get`, `user`, `ids`, `v` and `2`. A plural of four letters or more loses its `s`."""
    parts = [part.casefold() for part in _SEAMS.split(word[:_LONGEST]) if part]
    return [part.removesuffix("s") if len(part) > 3 else part for part in parts]


def _runs(text: str) -> Iterable[str]:
    return dict.fromkeys(_RUNS.findall(_BASE64.sub(r"\1", text)))


def _keys(run: str) -> tuple[list[str], list[str]]:
    """The exact keys and the loose keys of one run of words, or of unspaced characters."""
    if _UNSPACED.match(run):
        pairs = [first + second for first, second in pairwise(run)] or [run]
        return pairs, pairs
    words = _JOINTS.split(run)
    wholes = [word[:_LONGEST].casefold() for word in words]
    loose: list[str] = []
    for word, whole in zip(words, wholes, strict=True):
        parts = parts_of(word)
        is_random = len(parts) > max(3, len(word) / 2.5) or (len(parts) > 1 and _HEX.fullmatch(word))
        loose += [whole] if is_random else parts
    return [*wholes, *map(".".join, pairwise(wholes))], loose


def terms_for(keys: Iterable[str]) -> list[str]:
    terms: list[str] = []
    for key in keys:
        if unspaced := _CHARACTERS.match(key):
            terms += key
        terms.append(f"#{zlib.crc32(key.encode()) % _PAIR_TERMS}" if unspaced or "." in key else key)
    return list(dict.fromkeys(terms))


def index_terms(text: str, known: dict[str, list[str]]) -> list[str]:
    """`known` keeps the terms of each piece between spaces. Share it among texts, as most of their pieces recur."""
    terms: set[str] = set()
    for chunk in _slices(text):
        for piece in set(chunk.split()):
            if piece not in known:
                known[piece] = _terms_in(piece)
            terms.update(known[piece])
    return sorted(terms)


def _terms_in(piece: str) -> list[str]:
    piece = _unadorned(piece)
    # In `\name` the `n` may be an escape in JSON or part of a Windows path, so both readings are kept.
    runs = _runs(" ".join([piece, *_AFTER_ESCAPE.findall(piece)]))
    return terms_for([key for run in runs for keys in _keys(run) for key in keys])


def query_keys(query: str) -> tuple[list[str], list[str]]:
    """The keys of a text that has `query` as it is written, and those of one that only has its parts."""
    keys = [_keys(run) for run in _runs(_unadorned(query))]
    exact, loose = (list(dict.fromkeys(key for pair in keys for key in pair[side])) for side in (0, 1))
    return exact, loose
