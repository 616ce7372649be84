"""Every command and option. Each command names its function, which is imported only when it runs."""

from __future__ import annotations

import os
from argparse import Action, ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from typing import Any, NoReturn

_EXAMPLES = """\
examples:
  foldline demo                              no key or network needed
  foldline chat --model ollama:qwen3:8b
  foldline import old transcript.jsonl && foldline report old -o report.html

exit codes: 0 done, 1 failed, 2 bad input, 3 not found, 4 damaged log, 5 session busy, 6 turn unfinished"""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from foldline.cli.ui.terminal import safe

        super().error(safe(message))


class _Version(Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"foldline {version('foldline')}")
        parser.exit()


def count(text: str) -> int:
    """An option's value that is 0 or more."""
    if not (text.isdecimal() and len(text) <= 9):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 to 999999999")
    return int(text)


def positive(text: str) -> int:
    """An option's value that is 1 or more."""
    if not count(text):
        raise ArgumentTypeError("it must be 1 or more")
    return int(text)


def pair(text: str) -> tuple[str, str]:
    """An option's value that is KEY=VALUE."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def build_parser() -> ArgumentParser:
    """The parser of the whole command line."""
    parser = _Parser(
        prog="foldline",
        description="Agent sessions that never run out of context and never lose history.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(
        name: str, function: str, summary: str, *, session: bool = True, json: bool = True, scratch: bool = False
    ) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.set_defaults(function=function)
        if session:
            sub.add_argument("session", metavar="SESSION", help="the session's id")
        fallback = "a temporary file" if scratch else "$FOLDLINE_STORE, or else foldline.db"
        store = None if scratch else os.environ.get("FOLDLINE_STORE") or "foldline.db"
        sub.add_argument("--store", default=store, help=f"a SQLite file or a postgresql:// URL (default: {fallback})")
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    sub = command(
        "demo", "commands.demo:demo", "watch a session outgrow its window", session=False, json=False, scratch=True
    )
    _model_options(sub, "a real model to use in place of the scripted one")

    sub = command("chat", "commands.chat:chat", "talk to a model or an agent", session=False, json=False)
    _turn_options(sub)

    sub = command("run", "commands.run:run", "take one turn and print the reply", session=False)
    sub.add_argument("prompt", metavar="PROMPT", help="what to say, or - to read it from standard input")
    sub.add_argument("--attach", action="append", default=[], metavar="FILE", help="an image or a PDF; may be repeated")
    _turn_options(sub)

    sub = command("sessions", "commands.reading:sessions", "list the sessions in a store", session=False)
    sub.add_argument(
        "--where",
        type=pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="with this metadata; may be repeated",
    )
    sub.add_argument("--status", metavar="STATUS", help="whose latest turn has this status, such as interrupted")
    sub.add_argument("--recent", action="store_true", help="the latest first, and not in order of id")
    sub.add_argument("--subagents", action="store_true", help="with the sessions of sub-agents")
    sub.add_argument("--limit", type=positive, metavar="N", help="list at most N")

    sub = command("show", "commands.reading:show", "print a session's log, folded or not")
    start = sub.add_mutually_exclusive_group()
    start.add_argument("--after", type=count, default=0, metavar="EVENT", help="start after this event")
    start.add_argument("--last", type=positive, metavar="N", help="start N events from the end")
    sub.add_argument("--limit", type=positive, metavar="N", help="print at most N events")

    sub = command("context", "commands.reading:context", "print what the model sees, or saw")
    sub.add_argument("--at", type=positive, metavar="EVENT", help="as it was after this event")

    sub = command("compact", "commands.editing:compact", "fold a session now")
    sub.add_argument("--focus", metavar="TEXT", help="what a model's summary should give most room to")
    _model_options(sub, "the model that writes the summary (default: none, so the extractive summarizer does)")

    sub = command("search", "commands.reading:search", "search a session's whole history")
    sub.add_argument("query", nargs="+", metavar="QUERY", help="words, a phrase, a path or an id")
    sub.add_argument("--limit", type=positive, default=5, metavar="N", help="how many hits (default: 5)")
    sub.add_argument("--rewound", action="store_true", help="also search what has been taken back")

    command("verify", "commands.reading:verify", "audit a session's hash chain and checkpoints")

    sub = command("fork", "commands.editing:fork", "copy a session, whole or up to an event")
    sub.add_argument("new_session", metavar="NEW", help="the copy's id")
    sub.add_argument("--at", type=positive, metavar="EVENT", help="the last event to copy")

    sub = command("delete", "commands.editing:delete", "remove a session for good")
    sub.add_argument("-y", "--yes", action="store_true", help="do not ask first")

    sub = command("backup", "commands.backup:backup", "copy a SQLite store, even one in use", session=False)
    sub.add_argument("file", metavar="FILE", help="where to write the copy")
    sub.add_argument("-f", "--force", action="store_true", help="replace the file if it exists")

    sub = command("redact", "commands.editing:redact", "erase a text from a session for good")
    sub.add_argument(
        "text",
        nargs="?",
        metavar="TEXT",
        help="leave it out to type it unseen or pipe it in, so that it stays out of the shell's history",
    )

    sub = command("import", "commands.transfer:import_", "make a session from a transcript or an export")
    sub.add_argument(
        "file",
        metavar="FILE",
        help="from OpenAI, Anthropic, Claude Code, Codex CLI, Gemini CLI, opencode, pi, ATIF and more",
    )
    sub.add_argument("--append", action="store_true", help="add to the session if it exists")

    sub = command("export", "commands.transfer:export", "write a session out as JSON", json=False)
    sub.add_argument("-o", "--output", default="-", metavar="FILE", help="where to (default: standard output)")
    sub.add_argument(
        "--format",
        choices=("events", "openai-chat"),
        default="events",
        help="events (the default) is the log itself; openai-chat is its messages",
    )
    sub.add_argument("--json", action="store_true", help="write events as one JSON array, not as JSON Lines")

    sub = command("report", "commands.transfer:report", "write a session's report as one HTML page")
    sub.add_argument("-o", "--output", required=True, metavar="FILE", help="where to, or - for standard output")

    sub = command("bench", "commands.bench:bench", "time turns on your own endpoint", session=False, scratch=True)
    sub.add_argument("--turns", type=positive, default=10, metavar="N", help="turns to time (default: 10)")
    sub.add_argument("--history", type=count, default=0, metavar="N", help="messages to start with (default: 0)")
    _model_options(sub, "the model to time (default: $FOLDLINE_MODEL)", from_environment=True)
    return parser


def _model_options(parser: ArgumentParser, purpose: str, *, from_environment: bool = False) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", metavar="VENDOR:MODEL", help=purpose)
    group.add_argument("--base-url", metavar="URL", help="the server, such as http://127.0.0.1:8080/v1")
    group.add_argument("--window", type=positive, metavar="TOKENS", help="the context window, if it is not known")
    group.add_argument("--max-output", type=positive, metavar="TOKENS", help="the longest reply")
    group.add_argument("--api-key-env", metavar="NAME", help="the variable with the key (default: the vendor's own)")
    parser.set_defaults(default_model=os.environ.get("FOLDLINE_MODEL") if from_environment else None)


def _turn_options(parser: ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("-s", "--session", metavar="ID", help="the session to start or continue (default: a new one)")
    which.add_argument("-c", "--continue", dest="latest", action="store_true", help="continue the latest session")
    _model_options(parser, "the model (default: the agent's, or else $FOLDLINE_MODEL)", from_environment=True)
    group = parser.add_argument_group("agent")
    group.add_argument("--agent", metavar="MODULE:NAME", help="an Agent of your own, or a function that returns one")
    group.add_argument("--instructions", metavar="TEXT", help="the system prompt")
    group.add_argument(
        "--mcp", action="append", default=[], metavar="SERVER", help="an MCP server's command or URL; may be repeated"
    )
    group.add_argument("--trust-mcp", action="store_true", help="run those servers' tools without asking")
