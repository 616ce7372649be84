"""Tells whether a tool's output reports a failure, and finds the line that says why."""

from __future__ import annotations

import re

from foldline.runtime.patterns import regex

from .excerpts import ends_of, start_of

_READ = 6000  # Characters of an output that are searched for its error.
_WIDTH = 180

_COLOURS = regex(r"\x1b\[[\d;]{0,20}m")
# Many tools return their error as text, and do not mark it as one.
_OPENS_WITH_ERROR = regex(
    r'(?:[A-Z]{4,16}:\n)?\W{0,4}(?:error"?:(?! ?(?:null|false|""))|Traceback \(|tool_use_error>'
    r'|(?:ok|success)": ?false|status": ?"(?:error|failed)|(?:错误|錯誤|エラー|오류|ошибка|erreur|fehler|erro) ?[:：])',
    re.IGNORECASE,
)
# A command that is piped into `tail` succeeds whatever it printed. These lines come from one that did not.
_FAILED_COMMAND = regex(
    r"\n(?:Traceback \(most|FAILED |--- FAIL|FAIL\b|npm (?:error|ERR!)|panic: |fatal: |error(?:\[\w+\])?: "
    r"|make(?:\[\d+\])?: \*\*\*|(?:Command exited with|Process exited with|Exit) code:? [1-9]"
    r"|[^\s:]{1,200}+(?::[\d:]{1,12}+|:) (?:fatal )?error\b)"
)
# From the lines that say most to those that say least.
_TELLING_LINES = [
    regex(pattern)
    for pattern in (
        r"(?:Error|Exception)(?: \[\w+\])?: \S|error(?: [A-Z]+\d+|\[\w+\])?: \S|panic(?::|ked)|fatal: |^E {2,}\S",
        r"^\s*(?:[×✗✕●]|FAIL|--- FAIL|ERROR)|^\S+:\d+:(?:\d+:)? \S",
        r"(?i)error|fail|denied|not found|no such|cannot|could not|invalid|refused|timed out",
    )
]
_EXIT_STATUS = regex(r"(?i)\W*(?:error: )?(?:(?:command|process) )?exit(?:ed with)? (?:code|status):? \d+\W*")


def reports_failure(output: str, *, from_command: bool) -> bool:
    """Whether `output` says that its call failed. Only a command's is searched beyond its start."""
    if _OPENS_WITH_ERROR.match(output):
        return True
    return from_command and bool(_FAILED_COMMAND.search(f"\n{output[: _READ // 2]}\n{output[-_READ // 2 :]}"))


def error_line(output: str) -> str:
    """The line of a failed call's output that best says what went wrong, with its credentials masked."""
    if len(output) > 2 * _READ:  # Errors stand at the end as often as at the start.
        output = f"{ends_of(output[:_READ], _READ)}\n{ends_of(output[-_READ:], _READ)}"
    else:
        output = ends_of(output, 2 * _READ)
    lines = [line for line in _COLOURS.sub("", output).splitlines() if line.strip()]
    lines = [line for line in lines if not _EXIT_STATUS.fullmatch(line[:_WIDTH])] or lines
    if sum(map(len, lines)) + len(lines) <= _WIDTH // 2 or len(lines) == 1:
        return start_of(" ".join(lines), _WIDTH) or "(no output)"
    if "Traceback (most" in output:  # Python puts the exception last.
        lines.reverse()
    telling = (line for pattern in _TELLING_LINES for line in lines if pattern.search(line))
    return start_of(next(telling, lines[0]), _WIDTH)
