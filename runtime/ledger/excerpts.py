"""Ways to say a long text in fewer characters, using only its own words."""

from __future__ import annotations

import re

from foldline.runtime.patterns import regex
from foldline.runtime.secrets import mask_secrets

GAP = " … "

_MASKING_MARGIN = 400  # Characters read beyond a cut, so that a credential that lies across it is still recognised.

_CODE_BLOCK = regex(r"^[ \t]*+```.*?(?:^[ \t]*+```|\Z)", re.MULTILINE | re.DOTALL)
_MARKUP = regex(r"\*\*|^[ \t]*+(?:[-*•>] |[-|:= ]{3,}+$)", re.MULTILINE)
_HEADING = regex(r"^#++ ++(.*?):?$", re.MULTILINE)
_SENTENCE_END = regex(r"\n| … |(?<=[.!?;])(?<!\d\.)(?<!\.[a-z]\.)(?<!\b[A-Z]\.) |(?<=[。！？；])")
_SPECIFIC = regex(r"`|\d|_|[a-z][A-Z]|\w[./]\w")
# These two only adjust a score, so that text in another language is still ranked by its place and its specifics.
_EXPLAINS = regex(
    r"because|cause|(?:issue|problem|bug|reason|fix) (?:is|was)|instead|rather than|recommend|decid|can(?:no|')t"
    r"|unable|fail|fixed|found|must|n't |not "
)
_ANNOUNCES = regex(
    r"(?:(?:now|first|next|so|ok|okay|great|good),? )?(?:let me|let's|i'll|i will|i need to|if you (?:have|need)"
    r"|is there anything|feel free|please let me|thank you|you're (?:welcome|absolutely|right))"
)
_LEADS_IN = (":", "：")
_SHORTEST_STATEMENT = 20  # Bytes. Less than this is a word of praise or assent.


def shorten(text: str, width: int) -> str:
    """One line of at most `width` characters, with the start and the end of `text`."""
    if len(text) > 8 * width:
        text = f"{text[: 4 * width]}{GAP}{text[-4 * width :]}"
    text = " ".join(text.split())
    if len(text) <= width:
        return text
    # A name that is cut in two reads as another name, so cut at a space where there is one.
    head, tail = text[: width * 3 // 4], text[len(text) - width // 4 + len(GAP) :]
    if head.rfind(" ") > len(head) // 2:
        head = head.rpartition(" ")[0]
    return f"{head}{GAP}{tail.split(' ', 1)[-1]}"


def start_of(text: str, width: int) -> str:
    """The start of `text` as one line of at most `width` characters, with its credentials masked."""
    text = " ".join(mask_secrets(text[: width + _MASKING_MARGIN]).split())
    return text if len(text) <= width else f"{_whole_words(text[: width - 1])}…"


def ends_of(text: str, width: int) -> str:
    """About `width` characters of `text`, from its start and its end, with its credentials masked."""
    if len(text) <= width + 2 * _MASKING_MARGIN:
        return mask_secrets(text)
    head = mask_secrets(text[: width * 3 // 4 + _MASKING_MARGIN])[: width * 3 // 4]
    tail = mask_secrets(text[-(width // 4 + _MASKING_MARGIN) :])[-(width // 4) :]
    first_word = re.match(r"\S{0,80}\s", tail)
    return f"{_whole_words(head)}\n…\n{tail[first_word.end() if first_word else 0 :]}"


def _whole_words(start: str) -> str:
    last_break = max(map(start.rfind, " \n"))
    return start[:last_break] if last_break > len(start) * 2 // 3 else start


def prose_of(reply: str, width: int) -> str:
    """About `width` characters of a reply without its blocks of code, unless it is all code. Credentials are masked."""
    prose = _CODE_BLOCK.sub("", reply).strip() if "```" in reply else reply
    return ends_of(prose or reply, width)


def gist(text: str, width: int) -> str:
    """The most telling sentences of a reply, in their order, as one line of at most `width` characters."""
    if len(text) <= width and "\n" not in text:
        return text
    sentences = [each for each in _sentences(text) if not _is_filler(each) or _SPECIFIC.search(each)] or [text]
    scores = [_score(sentence, at, len(sentences)) for at, sentence in enumerate(sentences)]
    ranked = sorted(range(len(sentences)), key=lambda at: -scores[at])
    if len(sentences[ranked[0]]) >= width - len(GAP):
        return shorten(sentences[ranked[0]], width)
    chosen = []
    for at in ranked:
        if (cost := len(sentences[at]) + len(GAP)) <= width:
            chosen.append(at)
            width -= cost
    # A heading or a lead-in says nothing without what follows it.
    chosen = [at for at in chosen if at + 1 in chosen or not sentences[at].endswith(_LEADS_IN)] or chosen
    line, previous = "", 0
    for at in sorted(chosen):
        joint = GAP if at > previous + 1 else " " if line.endswith(tuple(".!?:;。！？：；")) else "; "
        line, previous = f"{line}{joint if line else ''}{sentences[at]}", at
    return " ".join(line.split())


def statements_in(text: str) -> str:
    """A remark without the sentences that only say what comes next, which the calls themselves show."""
    sentences = _sentences(text)
    if sentences and sentences[-1].endswith(_LEADS_IN) and not _EXPLAINS.search(sentences[-1]):
        sentences.pop()
    return "\n".join(sentence for sentence in sentences if not _is_filler(sentence))


def _sentences(text: str) -> list[str]:
    prose = _MARKUP.sub("", text) if "\n" in text or "**" in text else text
    pieces = (piece.strip() for piece in _SENTENCE_END.split(_HEADING.sub(r"\1:", prose) if "#" in prose else prose))
    return [piece for piece in pieces if piece.strip("…")]


def _is_filler(sentence: str) -> bool:
    if len(sentence.encode(errors="replace")) < _SHORTEST_STATEMENT and sentence.endswith(("!", ".", "！")):
        return not _SPECIFIC.search(sentence)
    return bool(_ANNOUNCES.match(sentence[:40].lower()))


def _score(sentence: str, place: int, count: int) -> float:
    """Replies lead with their point, and end with the question that the user's next words answer."""
    if _is_filler(sentence):
        return 0.3
    score = 1 / (1 + place / 4) + 0.4 * bool(_SPECIFIC.search(sentence)) + 0.4 * bool(_EXPLAINS.search(sentence))
    if place == count - 1 and sentence.endswith(("?", "？")):
        score += 0.45
    return score / 2 if sentence.endswith(_LEADS_IN) else score
