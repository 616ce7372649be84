"""Searches a session's raw log.

The index names a few dozen candidates: first those that may have the query as a phrase, and then, if there are too few,
those that score highest. Only these are read from the log, and their text decides the order and the passages.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Generic, TypeVar

from msgspec import Struct

from foldline.runtime.log.events import Message
from foldline.runtime.search.entries import ENTRY_LENGTH, SHORT
from foldline.runtime.search.passage import Exactness, best_match
from foldline.runtime.search.query import Query
from foldline.runtime.search.ranking import Candidate, Ranking, keys_for
from foldline.runtime.search.terms import MARK_BYTES
from foldline.runtime.view.text import plain_text, role_of, speaker_of

from .index import Index, Place, indexed_through, off_the_loop, with_index
from .reader import LogReader

_SPARE = 20  # Messages that are read beyond the hits asked for, since their text may change their order.
_BYTES_AT_ONCE = 1_000_000  # Candidates are judged, and let go, whenever so much has been read.
_MOST_COPIES = 60  # That are passed over in the hope of something different.

# Entries that have all of a phrase's words are checked for their order, in growing rounds, up to either limit.
_MOST_CHECKED = 4000
_MOST_MARK_PAGES = 120  # About half a million words.
_LARGEST_ROUND = 125

_T = TypeVar("_T")


class Hit(Struct, frozen=True, gc=False):
    """One message that a search found.

    Attributes:
        seq: The message's place in the log.
        text: The passage around the match.
        role: `"user"`, `"assistant"`, `"tool"` or `"system"`.
        offset: How many characters into the message the passage starts, as `read_history` counts them.
        speaker: The role, followed by the tool's or the participant's name if there is one: `"tool read_file"`.
        at: When the message was logged, in milliseconds since 1970, or 0 if that is not known.
    """

    seq: int
    text: str
    role: str
    offset: int = 0
    speaker: str = ""
    at: int = 0

    @property
    def date(self) -> datetime | None:
        """When the message was logged, in UTC, or None if that is not known."""
        return date_of(self.at)


def date_of(at: int) -> datetime | None:
    """An event's `at` in UTC, or None if it is 0 or no possible date."""
    try:
        return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=at) if at else None
    except OverflowError:
        return None


async def catch_up_index(log: LogReader, allowed_lag: int = 0) -> None:
    """Index every message logged so far. If this is cancelled, the batches that it has written stay.

    Args:
        log: The session's log.
        allowed_lag: Do nothing if the events that the index lacks have no more than about this many bytes.

    Raises:
        CorruptLog: An event that was still to be indexed is damaged.
    """

    async def nothing(index: Index) -> None:
        pass

    if allowed_lag:
        first, last = await indexed_through(log) + 1, (await log.head()).count
        if len(await log.store.read(log.session_id, first, last, allowed_lag)) > last - first:
            return
    await with_index(log, nothing)


async def search(log: LogReader, query: str, limit: int = 5, *, include_rewound: bool = False) -> list[Hit]:
    """Find the messages that best answer `query`, after bringing the index up to date.

    Cancelling it loses nothing but the indexing that was not yet written.

    Args:
        log: The session's log.
        query: Plain text: a question, a phrase, a name, a path or an id.
        limit: The most hits to give.
        include_rewound: Whether to find messages that a rewind took back.

    Returns:
        One hit for each message, best first. Those with the query as written come before all others.

    Raises:
        ValueError: `limit` is negative.
        CorruptLog: An event that had to be read is damaged.
    """
    if limit < 0:
        raise ValueError(f"limit must be 0 or more, not {limit}.")
    wanted = Query.of(query)
    if not wanted.written or not limit:
        return []

    async def search_in(index: Index) -> list[Hit]:
        hidden = [] if include_rewound else await log.taken_back(index.head.count)
        ranking = Ranking(wanted, await index.look_up(keys_for(wanted)), await index.entries_outside(hidden))
        return await _Search(log, index, wanted, ranking, min(limit, index.manifest.entries)).run()

    return await with_index(log, search_in)


class _Found(Struct, frozen=True, gc=False):
    hit: Hit
    exactness: Exactness
    score: float

    def merit(self) -> tuple[int, float, bool, int]:
        """Whole phrases are equally good, so among them the user's come first, and then the newest."""
        score = round(self.score, 6) if self.exactness < Exactness.WHOLE else 0.0
        return self.exactness, score, self.hit.role == "user", self.hit.seq


class _Choice(Generic[_T]):
    """Takes the first `wanted` messages that it is offered, but copies of earlier ones only to make up the number.

    Agents read the same file and get the same error many times, and the copies would crowd out all else.
    """

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self._seqs: set[int] = set()
        self._originals: dict[Hashable, _T] = {}
        self._copies: list[_T] = []

    def offer(self, seq: int, likeness: Hashable, candidate: _T) -> None:
        if seq in self._seqs:
            return
        self._seqs.add(seq)
        if likeness in self._originals:
            self._copies.append(candidate)
        else:
            self._originals[likeness] = candidate

    @property
    def is_made(self) -> bool:
        return len(self._originals) >= self.wanted or len(self._copies) >= self.wanted + _MOST_COPIES

    def chosen(self) -> list[_T]:
        return [*self._originals.values(), *self._copies][: self.wanted]


class _Search:
    """One search. The number of events that it reads does not depend on the log's length."""

    def __init__(self, log: LogReader, index: Index, query: Query, ranking: Ranking, limit: int) -> None:
        self._log = log
        self._index = index
        self._query = query
        self._ranking = ranking
        self._limit = limit
        self._found: dict[int, _Found] = {}

    async def run(self) -> list[Hit]:
        await self._read([(place, None) for place in await self._likely_phrases()])
        if len(self._found) < self._limit:
            await self._read(await self._highest_scores())
        return self._hits()

    async def _likely_phrases(self) -> list[Place]:
        """Entries that have the query's words in its order, going by their marks."""
        entries, choice = self._ranking.with_every_word(), _Choice[Place](self._limit + _SPARE)
        size, checked, pages_read = choice.wanted, 0, 0
        while checked < self._limit + _MOST_CHECKED and pages_read < self._limit + _MOST_MARK_PAGES:
            some = list(islice(entries, size))
            likely, pages = await self._index.in_order(some, self._query)
            for place, marks in likely:
                choice.offer(place.seq, hash(marks), place)
            if len(some) < size or choice.is_made:
                break
            checked, pages_read = checked + size, pages_read + pages
            size = min(2 * size, _LARGEST_ROUND)
        return choice.chosen()

    async def _highest_scores(self) -> list[tuple[Place, Candidate]]:
        """The best entry of each of the best messages that have not been found yet."""
        choice = _Choice[tuple[Place, Candidate]](self._limit + _SPARE - len(self._found))
        candidates = await off_the_loop(self._ranking.best, self._limit + _SPARE)
        for start in range(0, len(candidates), choice.wanted):
            some = candidates[start : start + choice.wanted]
            for place, candidate in zip(await self._index.places([one.entry for one in some]), some, strict=True):
                words = (place.stop_mark - place.first_mark) // MARK_BYTES
                # Two entries that are not short seldom have the same length and terms unless one is a copy.
                likeness = (words, *candidate.rarities) if words > SHORT else place.seq
                if place.seq not in self._found:
                    choice.offer(place.seq, likeness, (place, candidate))
            if choice.is_made:
                break
        return choice.chosen()

    async def _read(self, candidates: Sequence[tuple[Place, Candidate | None]]) -> None:
        """Judge each by its text. One with no score is a hit only if it has the whole phrase."""
        unjudged: list[tuple[Message, int, Candidate | None]] = []
        size = 0
        for count, (place, candidate) in enumerate(candidates, 1):
            ((row, event),) = await self._log.page(place.seq, place.seq)
            if isinstance(event, Message):
                unjudged.append((event, place.start, candidate))
            size += len(row.body)
            if size >= _BYTES_AT_ONCE or count == len(candidates):
                self._found |= await off_the_loop(self._judge, unjudged)
                unjudged, size = [], 0

    def _judge(self, candidates: Sequence[tuple[Message, int, Candidate | None]]) -> dict[int, _Found]:
        found = {}
        for message, start, candidate in candidates:
            text = plain_text(message)
            match = best_match(text[start : start + ENTRY_LENGTH], self._query, candidate.rarities if candidate else {})
            if candidate is None and match.exactness < Exactness.WHOLE:
                continue
            if candidate and candidate.rarities and not match.score:
                continue  # It only has another term with the same key.
            passage, offset = text[start + match.start : start + match.stop], start + match.start
            hit = Hit(message.seq, passage, role_of(message), offset, speaker_of(message), message.at)
            found[message.seq] = _Found(hit, match.exactness, candidate.final_score(match.score) if candidate else 0.0)
        return found

    def _hits(self) -> list[Hit]:
        """By merit, except that a passage which repeats a better one goes last among those as exact as itself."""
        seen: Counter[str] = Counter()
        ranked = []
        for found in sorted(self._found.values(), key=_Found.merit, reverse=True):
            ranked.append((-found.exactness, seen[found.hit.text], found.hit))
            seen[found.hit.text] += 1
        return [hit for *_, hit in sorted(ranked, key=lambda item: item[:2])[: self._limit]]
