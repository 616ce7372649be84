"""Reads a model's reply as a summary: its form is put right, and then its substance is judged.

Models write the headings that they are asked for in many ways, so any of those will do. What must be there is an
account of the goal, of the progress and of how to go on. That is how a summary is told from a reply that carries on
with the conversation, declines, or stops early.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from .prompt import HEADINGS

_GOAL, _PROGRESS, _FAILURES, _DECISIONS, _NEXT_STEPS, _CONTEXT = HEADINGS

# What models write for each heading, in lower case. They often translate the headings along with the text.
_WORDINGS = {
    _GOAL: r"(?:main |overall |user'?s? )?(?:goal|objective)s?|objeti[vf]os?|objectifs?|obiettiv[oi]|ziele?|doel|cel"
    r"|цел[ьи]|目[标標的]|ゴール|목표",
    _PROGRESS: r"(?:current )?progress(?: so far| made)?|progres[so]+|progrès|progression|avance(?:ment|s)?"
    r"|fortschritte?|voortgang|postępy?|прогресс|[进進][展度捗](?:状況|情况)?|진행(?: ?상황)?",
    _FAILURES: r"(?:failures?|errors?)(?: (?:and|&) fix(?:es)?)?|failed attempts|fall[oa]s y \w+|falhas e \w+"
    r"|échecs et \w+|fehl\w+ und \w+|ошибки и \w+|失[败敗][与和及と]\w{2,3}|실패\w? (?:및 )?\w+",
    _DECISIONS: r"(?:key )?decisions?(?: made)?|decisiones clave|decisões[ -]\w+|décisions clés|decisioni chiave"
    r"|\w* ?entscheidungen|ключевые решения"
    r"|(?:关键|關鍵|重要な?|主要?な?)[决決][策定](?:事項)?|(?:주요|핵심) 결정(?: ?사항)?",
    _NEXT_STEPS: r"next steps?|(?:próximos|siguientes) pass?os|prochaines étapes|prossimi passi|nächste schritte"
    r"|volgende stappen|następne kroki|(?:следующие|дальнейшие) шаги|下一步\w{0,2}|后续步骤|次のステップ|다음 단계",
    _CONTEXT: r"(?:critical |important |key )?context|conte[xs]t[eo] (?:cr[ií]ti\w+|importante?)|\w* ?kontext"
    r"|[\w ]*контекст|(?:关键|關鍵|重要な?)(?:上下文|背景|コンテキスト|文脈)\w{0,2}|(?:중요한?|핵심) (?:맥락|컨텍스트)",
}
_TITLES = {heading: re.compile(wordings) for heading, wordings in _WORDINGS.items()}

# A title among any marks, emoji and numbering, and then either nothing or a colon and the section's first words.
_TITLED_LINE = re.compile(
    r"(?P<marks>[\W\d_]{0,16}+(?:[IVX]{1,4}[.)] [*_]{0,2}|[一二三四五六]、)?)(?P<title>[^\W\d_][^:：*_#(（\n]{0,40}+)"
    r"(?:[(（][^)）\n]{0,40}[)）])?[*_# ]*+(?:[:：](?:[*_]{1,3}(?!\S))?|(?<=\* )[-–—]|$)(?P<rest>.*)"
)
_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})(.*)")
_RULE = re.compile(r"\s*[-=*_]{3,}\s*")
_REASONING = re.compile(r"\A\s*<(think|thinking|analysis)>.*?</\1>", re.DOTALL)
_WRAPPING_TAG = re.compile(r"^</?(?:summary|checkpoint|handover|handover_note|note|earlier_summary)>[ \t]*$", re.M)
_PLACEHOLDER = re.compile(r"\W*(?:none|n/?a|tbd|todo|unknown|\[[^\]]*\]|<[^>]*>)?\W*", re.IGNORECASE)
_UNFINISHED = ("...", "…", ":", ",", ";", "(", "—", "：", "，", "；", "（", "、")


def normalized(reply: str) -> str:
    """The summary in `reply`, with each heading as `## Heading` and without what the model wrapped it in.

    A reply with none of the headings is only stripped.
    """
    lines = _unwrapped(_WRAPPING_TAG.sub("", _REASONING.sub("", reply)).strip().splitlines())
    headings = dict(_headings(lines))
    written = []
    for at in range(min(headings, default=0), len(lines)):
        if at in headings:
            heading, first_words = headings[at]
            written.append(f"## {heading}\n{first_words}".rstrip())
        elif not (at - 1 in headings and _RULE.fullmatch(lines[at])):  # A heading may be underlined.
            written.append(lines[at])
    # Words before the first heading are dropped if they only announce the note. More than that is part of it.
    opening = [line for line in lines[: min(headings, default=0)] if line.strip() and not _announces(line)]
    return "\n".join([*opening, *written]).strip()


def defect_of(summary: str) -> str | None:
    """What is wrong with a `normalized` summary, as the end of a sentence, or `None` if it is sound."""
    lines = summary.splitlines()
    headings = dict(_headings(lines))
    filled, section = set(), ""
    for at, line in enumerate(lines):
        if at in headings:
            section = headings[at][0]
        elif not _PLACEHOLDER.fullmatch(line) or (section not in (_GOAL, _PROGRESS) and any(map(str.isalnum, line))):
            filled.add(section)
    missing = [heading for heading in (_GOAL, _PROGRESS) if heading not in filled]
    if not filled & {_NEXT_STEPS, _CONTEXT}:
        missing += [_NEXT_STEPS, _CONTEXT]
    if missing:
        return f"it has nothing under {', '.join(f'## {heading}' for heading in missing)}"
    if _fences(lines)[-1] or len(lines) - 1 in headings or summary.endswith(_UNFINISHED):
        return "it breaks off"
    return None


def _announces(line: str) -> bool:
    return line.startswith(("#", "**")) or line.rstrip().endswith((":", "：")) or bool(_RULE.fullmatch(line))


def _fences(lines: list[str]) -> list[str]:
    """For each line, the code fence that is open after it, or an empty string."""
    fence, after = "", []
    for line in lines:
        if marker := _FENCE.match(line):
            closes = fence and marker[1].startswith(fence) and not marker[2].strip()
            fence = "" if closes else fence or marker[1]
        after.append(fence)
    return after


def _unwrapped(lines: list[str]) -> list[str]:
    """What is inside a code fence around the whole summary, if there is one. It may have fences of its own."""
    markers = [at for at, line in enumerate(lines) if _FENCE.match(line)]
    if len(markers) < 2 or any(_headings(lines[: markers[0]])) or any(_headings(lines[markers[-1] + 1 :])):
        return lines
    return lines[markers[0] + 1 : markers[-1]]


def _headings(lines: list[str]) -> Iterator[tuple[int, tuple[str, str]]]:
    """The place of each line that opens a section, with its heading and the rest of that line.

    A line such as `- Goal: 5 ms` may also stand inside a section, so where a heading occurs more than once, the
    line that is marked most strongly opens it.
    """
    best: dict[str, tuple[int, int, str]] = {}
    for at, (line, fence) in enumerate(zip(lines, _fences(lines), strict=True)):
        if fence or not (found := _TITLED_LINE.match(line.rstrip())):
            continue
        title, rest = found["title"].strip(" .").casefold(), found["rest"].strip()
        strength = 2 if "#" in found["marks"] else 0 if rest else 1
        for heading, wordings in _TITLES.items():
            if wordings.fullmatch(title) and strength > best.get(heading, (-1,))[0]:
                best[heading] = (strength, at, rest)
    # Beside `#` headings, a weaker line is an item in a section.
    marked = sum(strength == 2 for strength, _, _ in best.values()) > len(best) / 2
    return ((at, (heading, rest)) for heading, (strength, at, rest) in best.items() if strength == 2 or not marked)
