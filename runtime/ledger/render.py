"""Shows a ledger within a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from foldline.runtime.log.ledger import Entry, Ledger
from foldline.runtime.sizing.tokens import count_tokens, fitting_length

from .names import spelled_out

MAX_CHARACTERS = 12_000
_ACCOUNT_SHARE = 0.22  # What the account of the work keeps for itself when there are names enough to fill the rest.
_LEAST_ACCOUNT = 55  # Tokens, enough for a request or two.
_WIDTHS = (2000, 1000, 500, 350, 250, 180, 120, 60, 30)


def shorten(text: str, width: int) -> str:
    """One line of at most `width` characters, with the start and the end of `text`."""
    if len(text) > 8 * width:
        text = f"{text[: 4 * width]} … {text[-4 * width :]}"
    text = " ".join(text.split())
    if len(text) <= width:
        return text
    # A name that is cut in two reads as another name, so cut at a space where there is one.
    head, tail = text[: width * 3 // 4], text[len(text) - width // 4 + 3 :]
    if head.rfind(" ") > len(head) // 2:
        head = head.rpartition(" ")[0]
    return f"{head} … {tail.split(' ', 1)[-1]}"


def take(items: Iterable[str], room: float, cost: Callable[[str], float]) -> list[str]:
    """The first of `items`, for as long as they fit."""
    taken = []
    for item in items:
        if (room := room - cost(item)) < 0:
            break
        taken.append(item)
    return taken


def fit(entries: Sequence[Entry], room: float, cost: Callable[[str], float], keep_first: bool = False) -> list[Entry]:
    """The newest entries that fit. They are shortened before any is dropped, the older ones more than the newest."""
    wanted = list(reversed(entries))
    if keep_first and wanted:
        wanted.insert(1, wanted.pop())
    for width in _WIDTHS:
        widths = [width * 3 if place <= keep_first and width >= 120 else width for place in range(len(wanted))]
        lines = (f"#{entry.seq} {shorten(entry.text, most)}\n" for entry, most in zip(wanted, widths, strict=True))
        count = len(take(lines, room, cost))
        if count == len(wanted) or (width <= 120 and count > keep_first):
            break
    kept = [Entry(entry.seq, shorten(entry.text, most)) for entry, most in zip(wanted[:count], widths, strict=False)]
    return sorted(kept, key=lambda entry: entry.seq)


class _Page:
    """Measures text as a share of the budget, by tokens or by characters, whichever runs out first."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def cost(self, text: str) -> float:
        return max(count_tokens(text) / self.tokens, len(text) / MAX_CHARACTERS)

    def entries(self, title: str, entries: Sequence[Entry], room: float, keep_first: bool = False) -> str:
        kept = fit(entries, room - self.cost(f"{title}:\n"), self.cost, keep_first)
        return "".join([f"{title}:\n", *(f"#{entry.seq} {entry.text}\n" for entry in kept)]) if kept else ""

    def listing(self, title: str, items: Iterable[str], room: float) -> str:
        kept = take((f" {item}," for item in items), room - self.cost(f"{title}:\n"), self.cost)
        return f"{title}:{''.join(kept)[:-1]}\n" if kept else ""


def _account(ledger: Ledger, page: _Page, room: float) -> str:
    tallies = [f"{t.tool} {t.calls}{f' ({t.failures} failed)' if t.failures else ''}" for t in ledger.tallies]
    asked = f"The user asked ({ledger.asked} in all; #N is an event's seq)" if page.tokens > 300 else "The user asked"
    # Each is given with its place on the page and its share. What one leaves unused goes to those after it.
    sections: list[tuple[int, int, Callable[[float], str]]] = [
        (1, 6, lambda room: page.listing("Calls made", tallies, room)),
        (3, 18, lambda room: page.listing("Files changed, latest first", ledger.changed, room)),
        (4, 7, lambda room: page.listing("Files read", ledger.read, room)),
        (2, 14, lambda room: page.entries("Latest calls", ledger.calls, room)),
        (5, 15, lambda room: page.entries("The assistant last said", ledger.replies, room)),
        (0, 40, lambda room: page.entries(asked, ledger.asks, room, keep_first=True)),
    ]
    written, shares = {}, 100
    for place, share, write in sections:
        written[place] = write(room * share / shares)
        room -= page.cost(written[place])
        shares -= share
    return "".join(text for _, text in sorted(written.items()))


def _names(ledger: Ledger, page: _Page, account: str) -> str:
    """The best names that fit, less those that the account or a longer name spells out."""
    title = "Names in play:"
    room = 1 - page.cost(f"{account}{title}")
    shown = spelled_out(account)
    costs: dict[str, float] = {}
    for name in (f'"{name.text}"' if " " in name.text else name.text for name in ledger.names):
        if name in shown:
            continue
        inside = spelled_out(name)
        replaced = sorted(inside & costs.keys())
        cost = page.cost(f" {name}")
        if (extra := cost - sum(costs[short] for short in replaced)) <= room:
            for short in replaced:
                del costs[short]
            costs[name] = cost
            room -= extra
            shown |= inside
    return " ".join([title, *costs]) if costs else ""


def render_ledger(ledger: Ledger, tokens: int) -> str:
    """The ledger as text of at most `tokens` tokens and 12,000 characters."""
    if tokens <= 0:
        return ""
    page = _Page(tokens)
    all_names = page.cost(" ".join(name.text for name in ledger.names))
    account = _account(ledger, page, max(_ACCOUNT_SHARE, min(_LEAST_ACCOUNT / tokens, 1), 0.98 - all_names))
    text = (account + _names(ledger, page, account))[:MAX_CHARACTERS]
    # Tokens can merge differently once the pieces are joined.
    return text[: fitting_length(text, tokens)].rstrip()
