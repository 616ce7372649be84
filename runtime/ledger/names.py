"""Picks out of any text the words that cannot be guessed again: paths, identifiers, ids and proper names."""

from __future__ import annotations

import math
from collections import Counter
from itertools import chain

from foldline.runtime.patterns import regex

_SHORTEST, _LONGEST = 3, 160

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul. A name in Latin letters may touch these with no space between.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U000323af"

# Every repeat is possessive or bounded, so no text makes these backtrack.
_ESCAPES = regex(r"\\[nrt](?![\w.-]{0,40}\\[^nrt\"\\])|\x1b\[[\d;]{0,20}m")
_WORD = rf"[^\W{_UNSPACED}]++"
_COMPOUND = regex(rf"(?:[~.]{{0,2}}/|--|[@#]|\.(?=[a-z]++\b))?{_WORD}(?:(?:://|::|/[.@]|[-./@\\]){_WORD})*+")
_PUNCTUATION = b"!\"$%&'()*+,;<=>?[]^`{|}"  # No name has any of these in it.
_SEPARATORS = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))
_WORDS = regex(_WORD)
_QUANTITY = regex(r"\d{1,4}+(?:[.,]\d++)?[a-zA-Z]{0,2}|\d++T\d++|[\d-]++T\d\d|line\d++")
_FILE = regex(
    r"[\w.-]*\.(?:[ch](?:pp)?|[jt]sx?|[cm]js|jsonl?|py|go|rs|rb|java|kt|swift|cs|php|sh|sql|md|txt|csv|ya?ml|toml|xml"
    r"|html|s?css|vue|ini|cfg|conf|env|lock|log|db|pdf|png|jpe?g|svg|docx|xlsx|pptx|ipynb|zip|gz|com|org|net|io)"
)
_NUMBERED = regex(r"#\d++|v?\d++(?:\.\d++){2,3}|(?:[A-Za-z]*+\d\w*+|[A-Z]++)(?:-[A-Za-z\d]++)++")
_KEBAB = regex(r"(?:--)?[a-z][a-z\d]*+(?:-[a-z\d]++)++|--[a-z]++")
# Random letters of both cases and digits, at length: a piece of an encoded file, or a key that nothing marks as one.
_SHORTEST_RANDOM = 28
_RANDOM = regex(
    rf"(?=[a-zA-Z+/]*+\d++[a-zA-Z+/]++\d)(?=[^a-z]*+[a-z])(?=[^A-Z]*+[A-Z])[a-zA-Z\d+/]{{{_SHORTEST_RANDOM}}}"
)
_QUOTED = regex(rf'[「『“《]([^\n「」『』“”《》]{{2,24}})[」』”》]|"([{_UNSPACED}][^"\n]{{1,24}})"')
_PROPER = regex(r'(?:": "|[a-z,] )([A-Z][a-z]{2,24}+(?: [A-Z][a-z]{2,24}+)?)\b(?![(.]\w)')

# How surely each kind of word is a name that could not be put together again from others.
_PATH, _IDENTIFIER, _FILE_NAME, _QUOTATION, _HYPHENATED, _PROPER_NAME = 1.2, 1.0, 0.8, 0.4, 0.12, 0.1

_Weighted = tuple[tuple[str, float], ...]


class NameFinder:
    """Finds the names in texts. It remembers each word that it has judged, so one finder should serve a whole fold.

    This is most of a fold's work, so Python code runs once for each distinct word, and never for each use of one.
    """

    def __init__(self) -> None:
        self._names_of: dict[bytes, tuple[str, ...]] = {}
        self._weights: dict[str, float] = {}

    def names_in(self, text: str, *, is_prose: bool) -> dict[str, float]:
        """Each name, weighted by its uses, by how surely it is a name and by how little room it takes.

        Args:
            text: Any text.
            is_prose: Whether a capital marks a person or a place, as it does not in code.
        """
        if "\\" in text or "\x1b" in text:
            text = _ESCAPES.sub(" ", text)
        found = dict.fromkeys(_PROPER.findall(text), _PROPER_NAME) if is_prose else {}
        if is_prose and not text.isascii():
            found.update((quoted[1] or quoted[2], _QUOTATION) for quoted in _QUOTED.finditer(text))
        chunks = text.encode(errors="replace").translate(_SEPARATORS).split()
        for chunk in set(chunks).difference(self._names_of):
            is_plain_word = len(chunk) < _SHORTEST or (chunk.isalpha() and chunk[1:].islower())
            self._names_of[chunk] = () if is_plain_word else self._split(chunk)
        uses = Counter(chain.from_iterable(map(self._names_of.__getitem__, chunks)))
        found.update({name: self._weights[name] * count for name, count in uses.items()})
        return found

    def _split(self, chunk: bytes) -> tuple[str, ...]:
        names = []
        for compound in _COMPOUND.findall(chunk[: 20 * _LONGEST].decode(errors="ignore")):
            for name, sureness in _judge(compound):
                names.append(name)
                self._weights[name] = sureness * _thrift(name)
        return tuple(names)


def _judge(compound: str) -> _Weighted:
    """The names in a run of words that punctuation joins. A path is one name, and `a.bC` gives only `bC`."""
    if not _SHORTEST <= len(compound) <= _LONGEST or (len(compound) >= _SHORTEST_RANDOM and _RANDOM.search(compound)):
        return ()
    if compound.isalnum() or compound.isidentifier():
        return ((compound, _IDENTIFIER),) if _is_identifier(compound) else ()
    if _QUANTITY.fullmatch(compound) or (compound[0] == "." and compound[1:].isalpha() and compound != ".env"):
        return ()
    words = _WORDS.findall(compound)
    file_name = compound.replace("\\", "/").rpartition("/")[2]
    is_file = bool(_FILE.fullmatch(file_name))
    if file_name != compound and (is_file or not compound[0].isalnum() or compound.count("/") > 1):
        if len(words) == 1 and not is_file and len(compound) < 5:  # The end of a tag, or a regular expression's flags.
            return ()
        return ((compound, _PATH),)
    if is_file or "@" in compound[1:]:
        return ((compound, _FILE_NAME),)
    if _NUMBERED.fullmatch(compound) and not compound.replace("-", "").isalpha():
        return ((compound, _FILE_NAME),)
    if _KEBAB.fullmatch(compound):
        return ((compound, _HYPHENATED),)
    return tuple((word, _IDENTIFIER) for word in words if _is_identifier(word))


def _is_identifier(word: str) -> bool:
    """Whether it has an inner capital, an underscore or a digit, and is no mere quantity."""
    if word.isalpha():
        return len(word) >= _SHORTEST and not word.isupper() and word[1:] != word[1:].lower()
    return len(word.strip("_")) >= _SHORTEST and not _QUANTITY.fullmatch(word)


def _thrift(name: str) -> float:
    """A long name takes the room of several short ones."""
    return math.sqrt(12 / min(max(len(name), 8), 60))


def spells_out(text: str, name: str) -> bool:
    """Whether `text` has `name`, other than inside a longer word."""
    at = text.find(name)
    while at >= 0:
        around = text[max(at - 1, 0) : at] + text[at + len(name) : at + len(name) + 1]
        if not any(mark == "_" or (mark.isascii() and mark.isalnum()) for mark in around):
            return True
        at = text.find(name, at + len(name))
    return False
