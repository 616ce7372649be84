"""Recall: ranked search over a session's raw log."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from anyio import to_thread
from msgspec import Struct

from foldline.kernel.stores.base import Head
from foldline.runtime.log.events import Event, Message
from foldline.runtime.search.passage import Match, Query, best_match
from foldline.runtime.search.terms import index_terms, terms_for
from foldline.runtime.view.text import is_recalled, plain_text, role_of

from .reader import PAGE, LogReader

_CANDIDATES = 60  # Events read for each way of looking, beyond the hits asked for.
_SAMPLE = 200  # Events listed for each word, to judge how rare it is.
_KEYS = 24  # Keys of a query that are looked up.


class Hit(Struct, frozen=True, gc=False):
    """`text` is the passage around the match, which starts `offset` characters into the event `seq`."""

    seq: int
    text: str
    role: str
    offset: int = 0


async def catch_up_index(log: LogReader) -> None:
    """Index every message logged so far. Of two callers at once, the store takes each page from the first."""
    last = (await log.head()).count
    after = await log.store.indexed(log.session_id)
    while after < last:
        page = await log.page(after + 1, min(after + PAGE, last))
        terms = await to_thread.run_sync(_terms_of, [event for _, event in page], abandon_on_cancel=True)
        row = page[-1][0]
        await log.store.index(log.session_id, after, Head(row.seq, row.digest), terms)
        before, after = after, await log.store.indexed(log.session_id)
        if after <= before:  # The session was deleted meanwhile.
            return


def _terms_of(events: Sequence[Event]) -> list[tuple[int, Sequence[str]]]:
    messages = (event for event in events if isinstance(event, Message) and not is_recalled(event))
    known: dict[str, list[str]] = {}
    return [(message.seq, terms) for message in messages if (terms := index_terms(plain_text(message), known))]


async def search(log: LogReader, query: str, limit: int = 5) -> list[Hit]:
    """The best `limit` messages: those with the query as written, then with all its words, then with the rarest."""
    if limit < 0:
        raise ValueError(f"limit must be 0 or more, not {limit}.")
    wanted = Query.of(query)
    if not wanted.exact or not limit:
        return []
    await catch_up_index(log)
    ranking = _Ranking(log, wanted, limit)
    await ranking.consider(await ranking.find(wanted.exact))
    if not ranking.phrases() and len(wanted.exact) > 1:  # Many newer messages may have a phrase's words apart.
        await ranking.consider(await ranking.find(wanted.exact, limit + 5 * _CANDIDATES))
    if ranking.phrases() < limit and wanted.loose and wanted.loose != wanted.exact:
        await ranking.consider(await ranking.find(wanted.loose))
    if len(ranking.found) < limit and len(wanted.words) > 1 and not wanted.is_name:
        await ranking.consider(await ranking.find_by_rarity())
    return ranking.hits()


class _Ranking:
    """The candidates of one search. Their number, and that of the lookups, does not depend on the log's length."""

    def __init__(self, log: LogReader, query: Query, limit: int) -> None:
        self.log = log
        self.query = query
        self.limit = limit
        self.rarity: dict[str, float] = {}
        self.found: dict[int, tuple[Match, str]] = {}

    async def find(self, keys: Sequence[str], limit: int = 0) -> list[int]:
        longest = sorted(keys, key=len, reverse=True)[:_KEYS]
        return await self.log.store.find(self.log.session_id, terms_for(longest), limit or self.limit + _CANDIDATES)

    async def find_by_rarity(self) -> list[int]:
        """Events with only some of the words. This also rates again those already found."""
        count = (await self.log.head()).count
        scores: Counter[int] = Counter()
        for word in sorted(self.query.words, key=len, reverse=True)[:_KEYS]:
            if seqs := await self.find([word], _SAMPLE):
                span = count - seqs[-1] + 1 if len(seqs) == _SAMPLE else count
                self.rarity[word] = math.log(1 + max(span, 1) / len(seqs))
                scores.update(dict.fromkeys(seqs, round(100 * self.rarity[word])))
        rarest = sorted(self.rarity, key=self.rarity.__getitem__, reverse=True)
        # A sample holds only a common word's newest events, so older ones are reached through several words at once.
        together = [
            seq for size in (len(rarest), 3, 2) if 1 < size <= len(rarest) for seq in await self.find(rarest[:size])
        ]
        best = sorted(scores, key=lambda seq: (scores[seq], seq), reverse=True)
        size = self.limit + _CANDIDATES // 2
        again, self.found = list(self.found), {}
        return list(dict.fromkeys([*again, *together[:size], *best[:size]]))

    async def consider(self, seqs: Sequence[int]) -> None:
        fresh = [seq for seq in seqs if seq not in self.found]
        for start in range(0, len(fresh), 16):
            events = [await self.log.event(seq) for seq in fresh[start : start + 16]]
            self.found |= await to_thread.run_sync(self._rate, events, abandon_on_cancel=True)

    def _rate(self, events: Sequence[Event]) -> dict[int, tuple[Match, str]]:
        return {
            event.seq: (match, role_of(event))
            for event in events
            if isinstance(event, Message) and (match := best_match(plain_text(event), self.query, self.rarity))
        }

    def phrases(self) -> int:
        return sum(match.exactness > 0 for match, _ in self.found.values())

    def hits(self) -> list[Hit]:
        """Among equal matches the user's come first, then the newest. One that repeats a better one goes last."""

        def merit(seq: int) -> tuple[int, bool, float, bool, int]:
            match, role = self.found[seq]
            return match.exactness, match.complete, match.score, role == "user", seq

        seen: Counter[str] = Counter()
        ranked = []
        for seq in sorted(self.found, key=merit, reverse=True):
            match, role = self.found[seq]
            ranked.append(((*merit(seq)[:2], -seen[match.passage]), Hit(seq, match.passage, role, match.offset)))
            seen[match.passage] += 1
        return [hit for _, hit in sorted(ranked, key=lambda pair: pair[0], reverse=True)[: self.limit]]
