"""Pairs each call with its result, and tells what the call did.

Tools are the user's own, so this goes by the words in a tool's name and in its arguments' keys.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Literal

from foldline.runtime.log.content import ToolCall
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult
from foldline.runtime.patterns import regex
from foldline.runtime.secrets import mask_secrets
from foldline.runtime.view.text import RECALL_NAMES, arguments_of

from .errors import reports_failure
from .excerpts import start_of

Effect = Literal["edits", "reads", "acts", "looks"]  # The first two are about files.

_LABEL_WIDTH = 150
_SHORT_LABEL_WIDTH = 28
_VALUE_WIDTH = 80
_LISTED_ARGUMENTS = 8
_LONGEST_PATH = 300
_LONGEST_NAME = 64  # Characters that are read of a tool's name, a key or a subcommand, which a model can make any size.
_COMMAND_READ = 2000  # Characters of a command that tell what it does.

_WORDS = regex(r"[A-Z]?[a-z]++|[A-Z]++(?![a-z])")
_FILE_KEYS = frozenset({"path", "paths", "file", "files", "filename", "filenames", "filepath"})
_COMMAND_KEYS = frozenset({"command", "cmd"})
_EDITS = frozenset(
    {"write", "edit", "create", "replace", "insert", "append", "patch", "update", "save"}
    | {"delete", "remove", "move", "rename"}
)
_READS = frozenset({"read", "view", "open", "cat", "get", "load"})
# A tool with none of these words is taken to change something, since to forget a change is the worse mistake.
_LOOKS = _READS | frozenset(
    {"search", "find", "list", "ls", "grep", "glob", "fetch", "lookup", "look", "query", "show", "describe", "check"}
    | {
        "think",
        "thoughts",
        "calculate",
        "todo",
        "status",
        "snapshot",
        "screenshot",
        "output",
        "wait",
        "retrieve",
        "inspect",
    }
)
_PATCHED = regex(r"^\*\*\* (?:Add|Update|Delete) File: (.+)", re.MULTILINE)

_PREAMBLE = regex(r"\A(?:(?:ba|z)?sh -l?c )?(?:cd \S++\s*+(?:&&|;)?\s*+)?(?:#.*+\s*+)*+(?:git add [^&\n]++&& )?")
_PAGING = regex(r"(?: 2>&1)?(?: \| (?:head|tail)(?: -n)?(?: -?\d++)?)?$")
_DEEP_FOLDERS = regex(r"(?<![\w./:~])(?:/[\w.@-]++){3,24}(?=/[\w.@-]++/[\w.@*-])")
_SHOWS_TEXT = regex(r"(?:cat|grep|rg|sed|head|tail|less|find|ls|git (?:diff|log|show|grep))\b")
_CHANGING_COMMAND = regex(
    r"(?:^|[;&|\n] ?|sudo |xargs )(?:mv|cp|rm|mkdir|touch|chmod|chown|ln|tee|patch|kill|sed -i"
    r"|(?:cat|echo) [^|;\n>]{0,200}+(?=> ?[\w/.~])"
    r"|git (?:commit|push|merge|rebase|reset|revert|restore|checkout|switch|stash|tag|mv|rm|cherry-pick|clone|init)"
    r"|curl [^|\n]{0,200}?-X ?(?:POST|PUT|PATCH|DELETE)"
    r"|\w++ (?:\w++ )?(?:install|uninstall|add|remove|publish|deploy|apply|create|delete|migrate|restart))(?![\w-])"
)


@lru_cache(maxsize=1024)
def _words_in(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORDS.findall(name))


def _is_file_key(key: str) -> bool:
    return not _FILE_KEYS.isdisjoint(_words_in(key[-_LONGEST_NAME:])[-1:])


class Step:
    """A call, and its result if it has one. A span has thousands, so nothing is worked out until it is asked for."""

    def __init__(self, seq: int, call: ToolCall, age: int) -> None:
        self.seq = seq  # Of the reply that made the call.
        self.age = age  # How many of the span's messages came after that reply.
        self.call = call
        self.result: ToolResult | None = None

    @cached_property
    def tool(self) -> str:
        return " ".join(self.call.name[:_LONGEST_NAME].split())

    @cached_property
    def arguments(self) -> list[tuple[str, str]]:
        return arguments_of(self.call)

    @cached_property
    def output(self) -> str:
        return self.result.text if self.result else ""

    @cached_property
    def command(self) -> str:
        """The shell command that the call ran, if it ran one. Beside a path, a `command` is an editor's instead."""
        words = " ".join(value[:_COMMAND_READ] for key, value in self.arguments if key in _COMMAND_KEYS)
        if words.isidentifier() and any(_is_file_key(key) for key, _ in self.arguments):
            return ""
        return _PREAMBLE.sub("", words) or words

    @cached_property
    def paths(self) -> list[str]:
        paths = [value for key, value in self.arguments if _is_file_key(key)]
        if "patch" in self.tool.lower() or self.command.startswith("apply_patch"):
            paths += [path for _, value in self.arguments for path in _PATCHED.findall(value)]
        paths = [path for path in paths if 0 < len(path) <= _LONGEST_PATH and path.isprintable()]
        return [mask_secrets(path) if ":" in path or "=" in path else path for path in paths]

    @cached_property
    def effect(self) -> Effect:
        if self.command and not self.command.startswith("apply_patch"):
            return "acts" if _CHANGING_COMMAND.search(self.command) else "looks"
        subcommand = next((value[:_LONGEST_NAME] for key, value in self.arguments if key in _COMMAND_KEYS), "")
        verbs = _words_in(subcommand or self.tool)
        if self.paths and not _EDITS.isdisjoint(verbs):
            return "edits"
        if self.paths and not _READS.isdisjoint(verbs):
            return "reads"
        # The first verb decides: `get_update` looks, and `update_status` acts.
        verb = next((word for word in verbs if word in _LOOKS or word in _EDITS), "")
        return "looks" if verb in _LOOKS else "acts"

    @cached_property
    def failed(self) -> bool:
        if self.result is None or self.result.is_error:
            return self.result is not None
        return reports_failure(self.output, from_command=bool(self.command) and not _SHOWS_TEXT.match(self.command))

    @property
    def succeeded(self) -> bool:
        return self.result is not None and not self.failed

    @cached_property
    def label(self) -> str:
        """The call in one line. Attempts at the same thing, such as two edits to one file, have the same label."""
        if self.effect in ("edits", "reads"):
            listed = ", ".join(self.paths[:_LISTED_ARGUMENTS])
        elif self.command:
            listed = _DEEP_FOLDERS.sub("…", mask_secrets(_PAGING.sub("", self.command)))
        else:
            # Short values say what a call was about, so they go before any that holds a whole document.
            first = sorted(self.arguments[:_LISTED_ARGUMENTS], key=lambda argument: len(argument[1]) > _VALUE_WIDTH)
            listed = ", ".join(_listed(key, value) for key, value in first)
        return f"{self.tool}({start_of(listed, _LABEL_WIDTH)})"

    @property
    def short_label(self) -> str:
        """Just enough to tell the call from its neighbours: the tool, and its command or its first value."""
        subject = self.label[len(self.tool) + 1 : -1]
        if not self.command and self.arguments:
            subject = subject.partition(", ")[0].partition("=")[2] or subject
        return f"{self.tool}({start_of(subject, _SHORT_LABEL_WIDTH)})"


def _listed(key: str, value: str) -> str:
    """A value with spaces is quoted, so that all of it is masked if its key says that it is a credential."""
    text = f'{key}="{value}"' if key and " " in value else f"{key}={value}".removeprefix("=")
    return start_of(text, _VALUE_WIDTH + len(key[:_LONGEST_NAME])) if len(value) > _VALUE_WIDTH else text


def steps_in(messages: Sequence[Message]) -> list[Step]:
    """The calls in `messages`, in order, apart from those that only recall earlier events."""
    steps: list[Step] = []
    waiting: dict[str, Step] = {}
    count = len(messages)
    for place, message in enumerate(messages, 1):
        if isinstance(message, AssistantMessage):
            made = [Step(message.seq, call, count - place) for call in message.calls if call.name not in RECALL_NAMES]
            waiting = {step.call.id: step for step in made}
            steps += made
        elif isinstance(message, ToolResult) and (step := waiting.pop(message.call_id, None)):
            step.result = message
    return steps
