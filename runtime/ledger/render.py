"""Shows a ledger as a page of text, within a budget of tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from foldline.runtime.log.ledger import Entry, Failure, Ledger, Source, Tally
from foldline.runtime.patterns import regex
from foldline.runtime.sizing.tokens import count_tokens, fitting_length

from .budget import fit
from .names import spells_out
from .upgrade import upgraded

PAGE_BESIDE_SUMMARY = 14_600
"""The most characters beside a summary. With a short one and its own wording, a checkpoint has about 15,000."""

PAGE_ALONE = 20_000
"""The most characters where the ledger must do the work of a summary too."""

_CHARACTERS_PER_TOKEN = 4.5  # In plain English. Most text has fewer, so a first page errs on the full side.
_FULL_ENOUGH = 0.93  # A draft that takes this share of its tokens is the last.
_AIM = 0.98  # The next draft aims at this share, since one that is a token over is of no use.
_MOST_DRAFTS = 5
_SHORTEST_NAME = 8  # Characters. With less room than this left, no more names are tried.
_TITLES_SIZE = 170  # Characters.
_SMALL_PAGE = 1200  # Characters. Below this, a title says no more than it must.

_ASKED = "The user asked"
_FAILED = "What failed"
_ACTIONS = "Changes made by calls"
_CALLS = "Latest calls"
_TALLIES = "Calls made"
_SOURCE_TITLES = {"changed": "Files changed", "read": "Files read", "other": "Other names"}
_TITLES = (_ASKED, _FAILED, _ACTIONS, _CALLS, _TALLIES, *_SOURCE_TITLES.values())
# A request keeps its line breaks, but none of its lines may pass for one of the ledger's own.
_OWN_LINE = regex(rf"(?<=[\n\r\v\f\x1c-\x1e\x85\u2028\u2029])(?= *#\d|{'|'.join(_TITLES)})")


def page_size(tokens: int, characters: int = PAGE_ALONE) -> int:
    """The most characters that a page within both limits could have."""
    return min(int(max(tokens, 0) * _CHARACTERS_PER_TOKEN), characters)


def render_ledger(ledger: Ledger, tokens: int, characters: int = PAGE_BESIDE_SUMMARY) -> str:
    """The ledger as text.

    Args:
        ledger: From `extend_ledger`, or from a stored checkpoint.
        tokens: The most tokens that the text may take.
        characters: The most characters that it may have.
    """
    ledger, room = upgraded(ledger), page_size(tokens, characters)
    # Pages are laid out in characters, since to count the tokens of every line would cost far more than a few drafts.
    best, fits, too_large = "", 0, room + 1
    for _ in range(_MOST_DRAFTS):
        page = _page(ledger, room)[:characters]
        used = count_tokens(page)
        if used <= tokens:
            best, fits = max(best, page, key=len), room
            if used >= tokens * _FULL_ENOUGH or room + 1 >= too_large:
                break
        else:
            too_large = room
        aim = int(min(room, len(page)) * tokens * _AIM / max(used, 1))
        room = aim if fits < aim < too_large else (fits + too_large) // 2
    return best or page[: fitting_length(page, tokens)].rstrip()


def _page(ledger: Ledger, room: int) -> str:
    kept = fit(ledger, room - min(_TITLES_SIZE, room // 8))
    legend = f" ({ledger.asked} in all; #N is an event's seq)" if room > _SMALL_PAGE else ""
    told = {action.seq for action in kept.actions} | {failure.seq for failure in kept.failures}
    before = _section(_ASKED + legend, _conversation(kept)) + _section(_FAILED, map(_failure, kept.failures))
    before += _section(_ACTIONS, map(_line, kept.actions))
    after = _section(_CALLS, (_line(call) for call in kept.calls if call.seq not in told))
    after += f"{_TALLIES}: {', '.join(map(_tally, kept.tallies))}\n" if kept.tallies else ""
    sources = _Sources(f"{before}{after}", room)
    sources.list_changed(kept.sources)
    sources.add_names(ledger.sources)
    return f"{before}{sources}{after}".rstrip()


def _section(title: str, lines: Iterable[str]) -> str:
    body = "".join(f"{line}\n" for line in lines)
    return f"{title}:\n{body}" if body else ""


def _line(entry: Entry) -> str:
    return f"#{entry.seq} {entry.text}"


def _conversation(ledger: Ledger) -> list[str]:
    """Requests and replies in their order, since a request such as "yes, the second" means nothing alone."""
    lines = [(ask.seq, _OWN_LINE.sub("> ", _line(ask))) for ask in (*ledger.asks, *ledger.long_asks)]
    lines += [(reply.seq, f"  #{reply.seq} assistant: {reply.text}") for reply in (*ledger.replies, *ledger.remarks)]
    return [line for _, line in sorted(lines, key=lambda line: line[0])]


def _failure(failure: Failure) -> str:
    notes = []
    if failure.count > 1:
        notes.append(f"{failure.count} times")
    if failure.worked_at:
        notes.append(f"worked at #{failure.worked_at}")
    line = f"#{failure.seq} {failure.call} -> {failure.error}"
    return f"{line} ({', '.join(notes)})" if notes else line


def _tally(tally: Tally) -> str:
    return f"{tally.tool} {tally.calls}{f' ({tally.failures} failed)' if tally.failures else ''}"


class _Sources:
    """The lines of files and names, which take whatever of `room` the rest of the page has left."""

    def __init__(self, rest_of_page: str, room: int) -> None:
        self._shown = rest_of_page
        self._room = room - len(rest_of_page)
        self._lines: dict[_Heading, list[str]] = {}
        self._kinds: set[str] = set()

    def list_changed(self, sources: Sequence[Source]) -> None:
        for source in reversed(sources):
            if source.kind == "changed":
                self._add(source, source.label)

    def add_names(self, sources: Sequence[Source]) -> None:
        """Add the weightiest names, less those that the page already spells out."""
        ranked = [(name.recent + name.lasting, name.text, source) for source in sources for name in source.names]
        for _, name, source in sorted(ranked, key=lambda entry: -entry[0]):
            if self._room < _SHORTEST_NAME:
                return
            if len(name) < self._room and (name == source.label or not spells_out(self._shown, name)):
                self._add(source, name)

    def _add(self, source: Source, name: str) -> None:
        """Put `name` on its source's line, if there is room for it and for any line and title that it needs."""
        heading = _Heading(source.kind, source.seq, source.label)
        line = "" if heading in self._lines else f"\n{heading}:"
        title = "" if source.kind in self._kinds else f"\n{_SOURCE_TITLES[source.kind]}:"
        word = "" if spells_out(source.label, name) else f' "{name}"' if " " in name else f" {name}"
        if len(added := title + line + word) <= self._room:
            self._room -= len(added)
            self._shown += added
            self._kinds.add(source.kind)
            self._lines.setdefault(heading, []).append(word)

    def __str__(self) -> str:
        lines = sorted(self._lines.items(), key=lambda line: line[0].seq)
        return "".join(
            _section(
                title,
                (f"{heading}{':' * any(words)}{''.join(words)}" for heading, words in lines if heading.kind == kind),
            )
            for kind, title in _SOURCE_TITLES.items()
        )


class _Heading(NamedTuple):
    kind: str
    seq: int
    label: str

    def __str__(self) -> str:
        return f"#{self.seq or '?'} {self.label}"
