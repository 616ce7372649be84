"""The manual's Markdown pages, as their code blocks, links and headings."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_NOT_RUN = re.compile(r"<!-- not run: (.+) -->")


@dataclass(frozen=True)
class Block:
    """A Python block. `output` is the text block right below it, and `not_run` the reason in a comment right above."""

    line: int
    code: str
    output: str | None
    not_run: str | None


def name_of(page):
    return str(page.relative_to(ROOT))


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def python_blocks(page):
    tokens = _tokens(page)
    return [
        Block(
            line=token.map[0] + 2,
            code=token.content,
            output=below.content if below and below.type == "fence" and below.info == "text" else None,
            not_run=found[1] if above and (found := _NOT_RUN.match(above.content)) else None,
        )
        for above, token, below in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False)
        if token.type == "fence" and token.info == "python"
    ]


def links(page):
    """Where its links and images point."""
    spans = (span for token in _tokens(page) for span in token.children or ())
    return [span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")]


def anchors(page):
    """Those of its headings, as GitHub makes them."""
    tokens = _tokens(page)
    titles = (title for start, title in pairwise(tokens) if start.type == "heading_open")
    texts = ("".join(span.content for span in title.children) for title in titles)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}
