"""A reply as it streams: Markdown on a terminal, and the text as it is anywhere else."""

from __future__ import annotations

import sys

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.spinner import Spinner
from rich.text import Text

from .terminal import console_on, safe, write

_MOST_REDRAWN = 8000  # Characters of an unfinished block.
_REPARSE_GROWTH = 1.125  # A block is parsed again only once it has grown by an eighth, so the cost stays linear.


def markdown(text: str) -> Markdown:
    """rich drops HTML, and an entity such as `&#x202e;` becomes a control only once it is parsed."""
    page = Markdown(safe(text), hyperlinks=False, code_theme="ansi_dark")
    tokens = list(page.parsed)
    for token in tokens:
        tokens += token.children or ()
        token.content = safe(token.content)
        token.type = {"html_inline": "text", "html_block": "code_block"}.get(token.type, token.type)
    return page


class PlainReply:
    """Writes each piece of text as it comes."""

    def __init__(self) -> None:
        self._line_is_open = False

    def wait(self, doing: str) -> None:
        """There is no spinner to show `doing` beside."""

    def add(self, text: str) -> None:
        """Show more of the reply."""
        write(sys.stdout, text, end="")
        sys.stdout.flush()
        self._line_is_open = not text.endswith("\n") if text else self._line_is_open

    def end(self) -> None:
        """Finish the text so far, so that something else can be printed."""
        self.add("\n" if self._line_is_open else "")


class MarkdownReply:
    """Finished blocks are printed for good. Only the last is redrawn, so a long reply scrolls like any output."""

    def __init__(self) -> None:
        self._console = console_on(sys.stdout)
        self._live: Live | None = None
        self._spinner = Spinner("dots", style="dim")
        self._text = ""
        self.typed = ""  # What the user is typing meanwhile, which is drawn below the reply.
        self._parsed = 0  # How long the text was when it last proved to be one block.

    def wait(self, doing: str) -> None:
        """Show a spinner, with `doing` beside it."""
        self._spinner.text = Text(safe(doing), "dim")
        if not self._live:
            self._live = Live(self, console=self._console, transient=True, refresh_per_second=12)
            self._live.start()

    def add(self, text: str) -> None:
        """Show more of the reply."""
        if not self._text:
            self.wait("")
        self._text += text
        if "\n" not in text or len(self._text) < int(self._parsed * _REPARSE_GROWTH):
            return
        lines = safe(self._text[: self._text.rindex("\n")]).split("\n")
        starts = [token.map[0] for token in Markdown("\n".join(lines)).parsed if token.map and not token.level]
        if len(starts) > 1:
            self._text = self._text.split("\n", starts[-1])[-1]
            self._print("\n".join(lines[: starts[-1]]))
        self._parsed = len(self._text)

    def end(self) -> None:
        """Finish the text so far, so that something else can be printed."""
        text, self._text, self._parsed = self._text, "", 0
        if self._live:
            self._live.stop()
            self._live = None
        if text.strip():
            self._print(text)

    def _print(self, text: str) -> None:
        self._console.print(_joined([*self._lines(text), []]), end="")

    def _lines(self, text: str) -> list[list[Segment]]:
        """Without the padding that would be copied with them, or the blank line that rich puts before a list."""
        lines = self._console.render_lines(markdown(text), pad=False)
        plain = ["".join(segment.text for segment in line).rstrip() for line in lines]
        first = next((index for index, line in enumerate(plain) if line), 0)
        last = max((index for index, line in enumerate(plain) if line), default=-1)
        return [Segment.adjust_line_length(lines[i], cell_len(plain[i]), pad=False) for i in range(first, last + 1)]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if text := self._text[-_MOST_REDRAWN:]:
            yield _joined(self._lines(text)[-max(console.height - 3, 1) :])
        yield self._spinner
        if self.typed:
            line = safe(self.typed).replace("\n", " ")[-max(console.width - 4, 1) :]
            yield Text.assemble(("> ", "bold cyan"), line, (" ", "reverse"), no_wrap=True, overflow="crop")


def _joined(lines: list[list[Segment]]) -> Segments:
    return Segments([segment for line in lines for segment in (*line, Segment.line())])
