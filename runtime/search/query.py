"""Reads a query: the phrase to find as written, and the terms to rank by when no text has it."""

from __future__ import annotations

from msgspec import Struct

from foldline.runtime.log.content import clean
from foldline.runtime.patterns import regex

from .terms import JOINED, UNSPACED, Vocabulary, key_of, new_stemmer, simplify, spellings, words_of

LONGEST_QUERY = 1000  # Characters. The rest is ignored.
_MOST_TERMS = 48  # Terms of each kind that are looked up. Long words tend to be rare, so those are kept.
_STOP_WEIGHT = 0.15  # Not nothing, since some are words of other languages, or the `A` in `plan A`.
_HAN_WEIGHT = 0.3  # One Han character can be a word, though pairs tell more.

_APART = regex(rf"[\s/\\,|{UNSPACED}]")
_HAN = regex("[\u3400-\u9fff]")

# English words that say how a question is put, not what it is about. They count in full in a phrase, and when they
# are all that there is. In other languages such words count for little by being common.
_STOP_WORDS = frozenset(
    """
    a about after again all also am an and any are aren as at be because been before being between both but by can
    could couldn d did didn do does doesn doing don during each for from had has have having he her here hers herself
    him himself his how i if in into is isn it its itself just ll m many me more most much my myself no nor not of on
    or other our ours re s she should so some such t than that the their theirs them themselves then there these they
    this those to too us ve very was wasn we were what when where whether which while who whom whose why will with
    would you your yours
    """.split()  # noqa: SIM905
)


class Term(Struct, frozen=True, gc=False):
    """`letters` show where a simplified text has the term, and `weight` scales what it is worth."""

    letters: str
    weight: float

    @property
    def is_stop_word(self) -> bool:
        """Whether a text that has only this is no answer."""
        return self.weight == _STOP_WEIGHT


class Query(Struct, frozen=True):
    """A query, ready to look up.

    Attributes:
        text: The query without the spaces and quotes around it.
        phrase: That text, simplified.
        marks: The marks of its words, in order.
        written: The keys that every text with the phrase has.
        parts: The keys that a text has if it has every part of every word, in any form, stop words aside.
        terms: What to rank by, under each key.
    """

    text: str
    phrase: str
    marks: bytes
    written: list[int]
    parts: list[int]
    terms: dict[int, Term]

    @classmethod
    def of(cls, query: str) -> Query:
        """Read `query`. Nothing in it has a special meaning, so this never fails."""
        text = clean(query[:LONGEST_QUERY]).strip()
        text = text.strip("\"'`“”").strip() or text
        stem = new_stemmer()
        words = words_of(text)
        written = [term for word in words for term in spellings(word)[0]]
        subject = [word for word in words if not _is_stop_word(word)] or words
        parts = {stem(part): _common_start(part, stem(part)) for word in subject for part in spellings(word)[1]}
        terms = {stem(word.casefold()): Term(word.casefold(), _STOP_WEIGHT) for word in words if word not in subject}
        terms |= {han: Term(han, _HAN_WEIGHT) for word in subject if len(word) > 2 for han in _HAN.findall(word)}
        for whole, split in map(spellings, subject):
            if len(split) > 1:  # An identifier counts as a whole, beside its parts.
                terms |= {term: Term(term, 1.0) for term in whole}
        terms |= {term: Term(letters, 1.0) for term, letters in parts.items()}
        kept = sorted(terms, key=lambda term: (terms[term].weight, len(term)), reverse=True)[:_MOST_TERMS]
        return cls(
            text,
            simplify(text),
            Vocabulary().add(text),
            [key_of(term) for term in sorted(dict.fromkeys(written), key=len, reverse=True)[:_MOST_TERMS]],
            [key_of(term) for term in kept if term in parts],
            {key_of(term): terms[term] for term in kept},
        )

    @property
    def is_name(self) -> bool:
        """Whether this is one word, id or identifier, of which a part is no answer."""
        return not _APART.search(self.text)

    def may_be_in(self, marks: bytes) -> bool:
        """Whether a text with these marks may have the phrase, whose first word may or may not be joined there."""
        return self.marks in marks or (self.marks[0] ^ JOINED).to_bytes() + self.marks[1:] in marks


def _is_stop_word(word: str) -> bool:
    is_acronym = len(word) > 1 and word.isupper()  # IT, US, WHO
    return word.casefold() in _STOP_WORDS and not is_acronym


def _common_start(word: str, stem: str) -> str:
    """The letters that the forms of a word share: `happ` for `happy` and `happiness`, `mak` for `make` and `making`."""
    start = stem
    while not word.startswith(start):
        start = start[:-1]
    return start[:-1] if len(start) > 3 and start[-1] in "eiy" else start
