"""Rolls a ledger forward over newly folded events."""

from __future__ import annotations

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from foldline.runtime.log.content import Thinking, ToolCall
from foldline.runtime.log.events import AssistantMessage, Event, Message, ToolResult, UserMessage
from foldline.runtime.log.ledger import Entry, Ledger, Name, Tally
from foldline.runtime.search.terms import parts_of
from foldline.runtime.view.text import RECALL_TOOLS, arguments_of, is_recalled

from .names import LONGEST, names_in
from .render import MAX_CHARACTERS, fit, shorten, take

# What one mention adds to a name's two weights, by who made it, and after how many messages each weight has halved.
# A name that was only seen is wanted soon or never. One that was used comes back much later.
_BY_USER, _BY_CALL, _BY_REPLY, _BY_RESULT = (300, 120), (250, 115), (100, 25), (165, 30)
_RECENT, _LASTING = 20, 600
_SCANNED = 60_000  # Characters read at each end of a text.
_CROWD = 100_000  # Names weighed at a time.

_FILE_KEYS = frozenset({"path", "file", "filename", "filepath"})
_CHANGES = frozenset(
    {"write", "edit", "create", "replace", "insert", "append", "patch", "update", "save"}
    | {"delete", "remove", "move", "rename"}
)
_READS = frozenset({"read", "view", "open", "cat", "get", "load"})
_PATCHED = re.compile(r"^\*\*\* (?:Add|Update|Delete) File: (.+)", re.MULTILINE)
_FAILURE = re.compile(r'\W{0,4}(?:error"?:(?! ?(?:null|false|""))|Traceback \()', re.IGNORECASE)


def extend_ledger(ledger: Ledger | None, events: Sequence[Event], tokens: int) -> Ledger:
    """`ledger` with `events` added, cut down to what could be shown in `tokens`."""
    messages = [event for event in events if isinstance(event, Message) and _is_work(event)]
    draft = _Draft(ledger or Ledger(), len(messages))
    for message in messages:
        draft.add(message)
    return draft.finish(min(tokens * 4, MAX_CHARACTERS))


def _is_work(message: Message) -> bool:
    if isinstance(message, UserMessage):
        return message.kind in ("request", "steer", "context")
    return not is_recalled(message)


def _fade(age: int) -> tuple[float, float]:
    return 0.5 ** (age / _RECENT), 0.5 ** (age / _LASTING)


def _ends(text: str) -> str:
    return text if len(text) <= 2 * _SCANNED else f"{text[:_SCANNED]}\n{text[-_SCANNED:]}"


class _Draft:
    def __init__(self, ledger: Ledger, age: int) -> None:
        self.age = age  # How many messages are still to come.
        self.asks, self.asked = list(ledger.asks), ledger.asked
        self.replies = list(ledger.replies)
        self.calls = list(ledger.calls)
        self.made = Counter({tally.tool: tally.calls for tally in ledger.tallies})
        self.failed = Counter({tally.tool: tally.failures for tally in ledger.tallies})
        self.changed, self.read = list(reversed(ledger.changed)), list(reversed(ledger.read))
        recent, lasting = _fade(age)
        self.weights = {name.text: (name.recent * recent, name.lasting * lasting) for name in ledger.names}
        self.open: dict[str, tuple[int, ToolCall, list[tuple[str, str]]]] = {}

    def add(self, message: Message) -> None:
        self.age -= 1
        match message:
            case UserMessage(kind="context"):
                self.mention(names_in(_ends(message.text)), _BY_RESULT)
            case UserMessage():
                self.asked += 1
                self.asks.append(Entry(message.seq, shorten(message.text, 2000) or "(no text)"))
                self.mention(names_in(_ends(message.text)), _BY_USER)
            case AssistantMessage():
                self.add_reply(message)
            case ToolResult():
                self.add_result(message)

    def add_reply(self, reply: AssistantMessage) -> None:
        if said := shorten(reply.text, 1500):
            self.replies.append(Entry(reply.seq, said))
        thought = [part.text for part in reply.parts if isinstance(part, Thinking)]
        self.mention(names_in(_ends("\n".join([*thought, reply.text]))), _BY_REPLY)
        self.open = {}
        for call in reply.calls:
            arguments = arguments_of(call)
            self.open[call.id] = (len(self.calls), call, arguments)
            if call.name in RECALL_TOOLS:
                continue
            self.made[shorten(call.name, 64)] += 1
            # Short values say what a call was about, so they go before any that holds a whole file.
            first = sorted(arguments[:8], key=lambda argument: len(argument[1]) > LONGEST or "\n" in argument[1])
            listed = ", ".join(f"{key}={shorten(value, 100)}".removeprefix("=") for key, value in first)
            self.calls.append(Entry(reply.seq, shorten(f"{call.name}({listed})", 240)))
            # A short value is a name whatever it looks like: a city, a person, a path with spaces.
            whole = {value: 0.3 for _, value in arguments if 2 <= len(value) <= 24 and _is_label(value)}
            self.mention(whole | names_in(_ends("\n".join(value for _, value in arguments))), _BY_CALL)

    def add_result(self, result: ToolResult) -> None:
        text = _ends(result.text)
        if opened := self.open.pop(result.call_id, None):
            place, call, arguments = opened
            if call.name in RECALL_TOOLS:
                return
            line = self.calls[place]
            if result.is_error or _FAILURE.match(text):
                self.failed[shorten(call.name, 64)] += 1
                self.calls[place] = Entry(line.seq, f"FAILED {line.text} -> {shorten(text, 100)}")
            else:
                self.calls[place] = Entry(line.seq, f"{line.text} -> {shorten(text, 60) if len(text) < 60 else 'ok'}")
                self.add_files(call.name, arguments)
        if self.age < 5 * _LASTING:  # Results are most of a long span, and by now theirs would weigh next to nothing.
            self.mention(names_in(text), _BY_RESULT)

    def add_files(self, tool: str, arguments: list[tuple[str, str]]) -> None:
        """Tools are the user's own, so what a call did to a file is told from the words in its name and keys."""
        paths = [value for key, value in arguments if _FILE_KEYS.intersection(parts_of(key)[-1:])]
        command = dict(arguments).get("command", "")  # One tool may both view and edit.
        verbs = set(parts_of(command if command.isidentifier() else tool))
        if "patch" in verbs:
            paths += [path for _, value in arguments for path in _PATCHED.findall(value)]
        paths = [path for path in paths if 0 < len(path) <= 2 * LONGEST and path.isprintable()]
        if verbs & _CHANGES:
            self.changed += paths
        elif verbs & _READS:
            self.read += paths

    def mention(self, names: dict[str, float], weights: tuple[int, int]) -> None:
        recent, lasting = (weight * left for weight, left in zip(weights, _fade(self.age), strict=True))
        for name, share in names.items():
            before = self.weights.get(name, (0, 0))
            self.weights[name] = (before[0] + recent * share, before[1] + lasting * share)
        if len(self.weights) > _CROWD:
            self.weights = {name: self.weights[name] for name in self.best_names(_CROWD // 4)}

    def best_names(self, count: int) -> list[str]:
        return heapq.nlargest(count, self.weights, key=lambda name: sum(self.weights[name]))

    def finish(self, room: int) -> Ledger:
        """`room` is the most characters that will be shown."""
        changed = dict.fromkeys(reversed(self.changed))
        read = dict.fromkeys(path for path in reversed(self.read) if path not in changed)
        names = take(self.best_names(room // 8), room * 2, lambda name: len(name) + 10)
        account = max(room / 3, room - sum(map(len, names)))
        tools = take((tool for tool, _ in self.made.most_common()), account / 6, lambda tool: len(tool) + 4)
        return Ledger(
            asks=tuple(fit(_distinct(self.asks), account * 0.9, len, keep_first=True)),
            asked=self.asked,
            replies=tuple(fit(self.replies[-4:], account * 0.3, len)),
            calls=tuple(fit(self.calls[-40:], account * 0.3, len)),
            tallies=tuple(Tally(tool, self.made[tool], self.failed[tool]) for tool in tools),
            changed=tuple(take(changed, account / 2, len)),
            read=tuple(take(read, account / 4, len)),
            names=tuple(Name(name, *map(round, self.weights[name])) for name in names),
        )


def _is_label(value: str) -> bool:
    return value.replace(" ", "").isalpha() and value == value.strip() and value not in ("true", "false", "null")


def _distinct(asks: Iterable[Entry]) -> list[Entry]:
    """A request that was made again is told once, at its latest place."""
    return sorted({ask.text: ask for ask in asks}.values(), key=lambda ask: ask.seq)
