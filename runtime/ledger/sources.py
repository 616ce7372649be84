"""Weighs the names in newly folded events, and files each under the file, call or speaker that it belongs to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from foldline.runtime.log.events import AssistantMessage, Message, UserMessage
from foldline.runtime.log.ledger import Name, Source, SourceKind
from foldline.runtime.secrets import mask_secrets

from .excerpts import ends_of
from .names import NameFinder
from .steps import Step


class _Weight(NamedTuple):
    recent: float
    lasting: float


# What one mention adds to a name's two weights, by who made it. A name that was only seen is wanted soon or never.
# One that was used comes back much later.
_BY_USER = _Weight(300, 120)
_BY_CALL = _Weight(250, 115)
_BY_REPLY = _Weight(100, 25)
_BY_RESULT = _Weight(165, 30)
_HALF_LIFE = _Weight(20, 600)  # Messages.
_REPEATS = 0.85  # Within one text, n mentions count as n to this power.

# A page holds a few hundred names, and the newest text supplies nearly all of them. So each kind of text is read
# from the newest back, up to this many characters for each one that is stored, and a fold's cost has a bound.
_READ_PER_CHARACTER = 6
_LEAST_READ = 30_000
_LEAST_OF_A_TEXT = 2000
_PER_TEXT = 200  # Even an empty text takes as long as this many characters.
_STALE = 5 * _HALF_LIFE.recent  # Messages. Names that were only seen so long ago lose to those of a full page.

# How strongly a mention ties a name to its place, where an ordinary one counts 1. A path stays with its own file.
_PATH_CLAIM, _FILE_CLAIM = 100, 3

_LISTING = 40  # Names. A result with more is a listing, and running the call again is better than remembering it.

# Stored sizes, in characters.
_STORED_NAME, _STORED_PLACE = 12, 20  # Beyond the name's or the label's own text.
_TYPICAL_NAME = 50  # With its part of a label.


class _Place:
    """A source while its names are being weighed. Few calls end up with a name, so a call's label is made late."""

    def __init__(self, seq: int, subject: str | Step, kind: SourceKind) -> None:
        self.seq, self._subject, self.kind = seq, subject, kind
        self.names: list[Name] = []

    @cached_property
    def label(self) -> str:
        return self._subject if isinstance(self._subject, str) else self._subject.short_label


class _Mentions:
    """The weights of one name, and the place with the strongest claim to it."""

    __slots__ = ("claim", "lasting", "place", "recent")

    def __init__(self, recent: float, lasting: float, place: _Place, claim: float) -> None:
        self.recent, self.lasting, self.place, self.claim = recent, lasting, place, claim


class _Reader:
    """Reads one kind of text, until it has read `characters` of it."""

    def __init__(self, characters: int, unmasked: list[str]) -> None:
        self._left, self._unmasked = characters, unmasked

    @property
    def is_done(self) -> bool:
        return self._left <= 0

    def read(self, text: str) -> str:
        """The text, or its two ends if it would leave too little for the texts before it."""
        if len(text) > (most := max(self._left * 2 // 3, _LEAST_OF_A_TEXT)):
            text = ends_of(text, most)
        else:
            self._unmasked.append(text)
        self._left -= len(text) + _PER_TEXT
        return text


def extend_sources(
    sources: Iterable[Source], messages: Sequence[Message], steps: Sequence[Step], room: int
) -> tuple[Source, ...]:
    """`sources` with the files and names in `messages` added, and the best names kept, in `room` stored characters."""
    index = _Index(sources, len(messages), room)
    for step in steps:
        index.add_files(step)
    index.add_calls(steps)
    index.add_speech(messages)
    return index.best()


def _faded(weight: _Weight, age: int) -> _Weight:
    recent, lasting = (part * 0.5 ** (age / half_life) for part, half_life in zip(weight, _HALF_LIFE, strict=True))
    return _Weight(recent, lasting)


class _Index:
    def __init__(self, sources: Iterable[Source], age: int, room: int) -> None:
        self._room = room
        self._enough = room // _TYPICAL_NAME
        self._finder = NameFinder()
        self._unmasked: list[str] = []
        self._files: dict[str, _Place] = {}
        self._names: dict[str, _Mentions] = {}
        left = _faded(_Weight(1, 1), age)
        for source in sources:
            place = _Place(source.seq, source.label, source.kind)
            if source.kind != "other":
                self._files[source.label] = place
            for name in source.names:
                recent, lasting = name.recent * left.recent, name.lasting * left.lasting
                self._names[name.text] = _Mentions(recent, lasting, place, (recent + lasting) / 2)

    def add_files(self, step: Step) -> None:
        if step.effect in ("edits", "reads") and step.succeeded:
            for path in step.paths:
                place = self._files.setdefault(path, _Place(step.seq, path, "read"))
                if step.effect == "edits":
                    place.seq, place.kind = step.seq, "changed"
                elif place.kind == "read":
                    place.seq = step.seq
                self._mention({path: 1}, _BY_CALL, step.age, place, claim=_PATH_CLAIM)

    def add_calls(self, steps: Sequence[Step]) -> None:
        arguments, results = self._reader(1), self._reader(0.8)
        for step in reversed(steps):
            wants_result = not results.is_done and (step.age < _STALE or len(self._names) < self._enough)
            if arguments.is_done and not wants_result:
                return
            is_file = step.effect in ("edits", "reads") and step.paths[0] in self._files
            place = self._files[step.paths[0]] if is_file else _Place(step.seq, step, "other")
            # A file's line is on the page anyway, and says most about a name.
            claim = _FILE_CLAIM if is_file else 1
            if not arguments.is_done:
                # A value is masked by its key, but the keys themselves are in the tool's schema, and no names.
                text = arguments.read("\n".join(f'{key}: "{value}"' for key, value in step.arguments))
                names = self._finder.names_in(text, is_prose=not (is_file or step.command))
                for key, _ in step.arguments:
                    names.pop(key, None)
                self._mention(names, _BY_CALL, step.age, place, claim)
            if wants_result:
                names = self._finder.names_in(results.read(step.output), is_prose=not (is_file or step.command))
                if not is_file and len(names) > _LISTING:
                    best = sorted(names, key=lambda name: -names[name])[:_LISTING]
                    names = {name: names[name] for name in best}
                self._mention(names, _BY_RESULT, step.age - 1, place, claim)

    def add_speech(self, messages: Sequence[Message]) -> None:
        users, replies = self._reader(0.2), self._reader(0.1)
        for age, message in enumerate(reversed(messages)):
            if isinstance(message, UserMessage) and not users.is_done:
                speaker, weight = ("context", _BY_RESULT) if message.kind == "context" else ("user", _BY_USER)
                text = users.read(message.text)
            elif isinstance(message, AssistantMessage) and not replies.is_done and message.text:
                speaker, weight, text = "assistant", _BY_REPLY, replies.read(message.text)
            else:
                continue
            place = _Place(message.seq, speaker, "other")
            self._mention(self._finder.names_in(text, is_prose=True), weight, age, place, claim=1)

    def best(self) -> tuple[Source, ...]:
        room = self._room
        kept = dict.fromkeys(place for place in self._files.values() if place.kind == "changed")
        for secret in self._credentials():
            self._names.pop(secret, None)
        for text, name in sorted(self._names.items(), key=lambda item: -item[1].recent - item[1].lasting):
            place_size = 0 if name.place.names else len(name.place.label) + _STORED_PLACE
            if (room := room - len(text) - _STORED_NAME - place_size) < 0:
                break
            name.place.names.append(Name(text, round(name.recent), round(name.lasting)))
            kept[name.place] = None
        sources = (Source(place.seq, place.label, place.kind, tuple(place.names)) for place in kept)
        return tuple(sorted(sources, key=lambda source: source.seq))

    def _reader(self, share: float) -> _Reader:
        return _Reader(int(max(self._room * _READ_PER_CHARACTER, _LEAST_READ) * share), self._unmasked)

    def _credentials(self) -> set[str]:
        """The names that masking would take out of the texts that were read.

        All are masked at once, which is quicker, and also drops a password where it recurs with nothing to mark it.
        """
        text = "\n".join(self._unmasked)
        if (masked := mask_secrets(text)) == text:
            return set()
        before, after = set(text.split("\n")), set(masked.split("\n"))
        lost, left = (
            self._finder.names_in("\n".join(lines), is_prose=True) for lines in (before - after, after - before)
        )
        return lost.keys() - left.keys()

    def _mention(self, names: dict[str, float], weight: _Weight, age: int, place: _Place, claim: float) -> None:
        recent, lasting = _faded(weight, age)
        claim *= recent + lasting
        for text, uses in names.items():
            share = uses**_REPEATS if uses > 1 else uses
            if (name := self._names.get(text)) is None:
                self._names[text] = _Mentions(recent * share, lasting * share, place, claim * share)
                continue
            name.recent += recent * share
            name.lasting += lasting * share
            if claim * share > name.claim:
                name.place, name.claim = place, claim * share
