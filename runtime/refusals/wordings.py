"""How servers word their refusals. The patterns are for text in lower case, with spaces for underscores.

They name ideas (a thing measured, too much of it, a stated bound) and not sentences, so as to hold for unseen servers.
"""

from __future__ import annotations

import re

_N = r"(\d{3,10})\b(?! ?char)"  # A smaller number is no size in tokens.
_EXCESS = (
    r"(?:exceed|too (?:long|large|big|many|much|high)|(?:greater|larger|longer|more|bigger) than|overflow|surpass|"
    r"\b(?:over the|above|beyond)\b|(?:not|n't) fit|must (?:be|have) (?:<|less|at most|no more)\D{0,20}\d{3}|"
    r"reduce the|shorten)"
)
_BOUND = (
    r"(?:\bmax(?:imum)?\b(?! \w* ?tokens)|at most|up to|\blimit\b|configured|\brange\b|between|less than|> ?\d|范围)"
)
_WINDOW = r"(?:context[ -]?(?:length|window|size|limit)|model len(?:gth)?|\bn(?:um)? ctx|max seq len|sequence length)"
_CAP = r"max(?:imum)? ?(?:completion|output|new|gen)? ?tokens"
_INPUT = r"\b(?:prompt|input|conversation|message|history)s?\b(?![.\[]| cache)"  # Not a path, as in `messages[3].id`.

# What would mislead: links, a validator's word for any value, a setting's name, and MiniMax's closing error code.
_NOISE = r"https?://\S+|\binput should\b|invalid input:|budget tokens|(?<=exceeds limit) \(2013\)|(?<=\d),(?=\d{3}\b)"

PER_PERIOD = r"per[ -]?(?:sec|min|hour|day|week|month)|\b(?:[tr]p[md]|hourly|daily|weekly|monthly)\b"
THROTTLED = (
    rf"rate[ -]?limit|throttl|too many (?:\w+ )?requests|resource exhausted|please wait|\bquota\b|{PER_PERIOD}|"
    r"exceeded your.{0,30}usage|限流|频率"
)
BILLING = (
    r"insufficient (?:quota|balance|credit|funds)|spend(?:ing)? limit|credit balance|(?:more|out of|any) credits|"
    r"credits? (?:\w+ )?exhausted|billing (?:error|hard|not)|payment required|usage limits|arrearage|"
    r"budget (?:has been )?exceeded|余额不足|欠费"
)
AUTH = (
    r"authentication|unauthori[sz]ed|permission (?:error|denied)|(?:incorrect|invalid) api[ -]?key|"
    r"(?:api[ -]?key|(?:security|access) token).{0,40}(?:not valid|invalid|expired)"
)
MODELS_MISTAKE = r"code: (?:tool use|output parse|json validate) failed"
STRAINED = r"overload|timed? ?out|first token|concurren"
BUSY = rf"{STRAINED}|server error|api error|unavailable|internal|capacity|try (?:\w+ ){{0,2}}again|upstream"
FINAL = r"invalid|not found|policy|inappropriate|content filter|moderation"
BYTES = (
    rf"(?m:(?:type|code): request too large$)|(?:entity|payload|body).{{0,30}}{_EXCESS}(?!.*\d tokens)|"
    rf"{_EXCESS}.{{0,60}}\d ?(?:bytes|[km]i?b)\b|(?:content|text|output|input)\W+string too long|"
    r"too (?:many|much) (?:\w+ ){0,2}(?:images|media|bytes)|(?:max(?:imum)?|at most)(?: of)? \d+ (?:pdf pages|image)|"
    r"message size \d+ exceeds|prompt: expected maxlength|(?:messages|input)\W+array too long|"
    r"messages\W+is too long.{0,60}items|请求过大"
)
THINKING = (
    r"signature.{0,40}thinking|thinking.{0,60}(?:block|signature)|thought.?signature|encrypted content|"
    r"(?:of type|required) .reasoning|reasoning content|\brs \w+.{0,10} not found|"
    r"compaction (?:signature invalid|content mismatch)"
)
NO_TOOLS = (
    r"(?:not|n't|no endpoints found that) support (?:tool|function)(?:s\b| use| call)|"
    r"(?:tools|tool (?:use|calling)|function calling)\W{0,2} (?:is |are )?(?:not (?:supported|enabled)|unsupported)|"
    r"tools param requires|tool choice requires|(?:unsupported parameter|argument supplied): \W?tools\b"
)

# Each of these is an overflow if all of its patterns are found.
_OVERFLOWS = (
    (_WINDOW, rf"{_EXCESS}|{_BOUND}|\bfull\b|reached|of only|you requested"),
    (rf"context ?(?:exceeded|overflow|reached)|{_EXCESS}.{{0,40}}\bcontext\b(?! dead| cancel)",),
    (rf"(?:{_INPUT}|request|text|context)(?: is| was| are| has)? too (?:long|large|big|much)|more tokens than",),
    (rf"{_INPUT}|\brequest(?:ed)?\b(?! error)", r"(?<!max )\btokens?\b", rf"{_EXCESS}|{_BOUND}.{{0,40}}\d{{3}}"),
    (rf"{_INPUT} (?:length|size).{{0,30}}{_EXCESS}|reached.{{0,20}}conversation limit",),
    (rf"{_INPUT}.{{0,60}}{_EXCESS}.{{0,60}}length|(?:{_EXCESS}|{_BOUND}).{{0,20}}(?:{_INPUT} length|length of the)",),
    (rf"too many (?:\w+ )?tokens|\btokens?\b.{{0,40}}{_EXCESS}|tokens? limit",),
    (rf"{_CAP} must be at least 1, got (?:-|0)",),  # vLLM's default cap is what the prompt leaves.
    (r"上下文|输入|内容|长度|prompt|token", r"超[过出长]|过长"),
)

NAMED_WINDOW = (
    rf"(?<!requires a )(?:{_WINDOW}|(?:maximum|max|allowed) (?:(?:prompt|input) (?:length|tokens)|length))"
    rf"(?: of \S+(?= is)| is| of| only| just|[ (:=]|max total tokens)+{_N}",
)
WINDOW = (
    rf"\bn ctx\W+{_N}",
    rf"(?:\+ \d+|tokens(?:: \d+)?) > {_N}",
    rf"{_N} (?:tokens? )?(?:maximum|max\b|context)",
    *NAMED_WINDOW,
    rf"(?:limit|allowed|maximum|max size|be <=?|less than|not exceed|at most|up to|\[1,)"
    rf"(?: is| of| for this model|[ (:=])+{_N}",
)
PROMPT = (
    rf"\bn (?:prompt tokens|keep)\W+{_N}",
    rf"{_N}\W{{1,2}}(?:tokens )?(?:in (?:the|your) (?:messages|prompt)|of text input|from the input|inputs?\W+tokens)",
    rf"{_N}(?: \+ \d+| tokens) >",
    rf"(?:resulted in|contains|token count|(?:request|input|prompt)(?: \(?length| has| is too long)?)"
    rf"(?: of| is|[ (:])+{_N}",
)
OUTPUT = (
    rf"(\d{{1,10}})\W{{1,2}}(?:tokens )?(?:(?:in|for) the (?:completion|output)|output tokens|{_CAP})",
    r"\d \+ (\d{1,10})",
    rf"(?<!and ){_CAP}\W*(?:is too large\W*)?{_N}",
)
_HIGHEST_CAP = (rf"(?:> |at most |equal to\W+|<= ?|\[1, ?|\b[01] and |(?:limit|maximum)(?: value)?(?: of| is)\W+){_N}",)
ALLOWANCE = (rf"limit\W+{_N}",)
REQUESTED = (rf"requested\W+{_N}",)


def plain(text: str) -> str:
    return re.sub(_NOISE, "", " ".join(text.lower().replace("_", " ").split()))


def says_overflow(text: str) -> bool:
    return any(all(re.search(pattern, text) for pattern in patterns) for patterns in _OVERFLOWS)


def blames_cap_alone(message: str) -> bool:
    too_high = re.search(f"{_EXCESS}|{_BOUND}", message) and not re.search("must be (?:greater|at least)", message)
    names_input = re.search(f"{_INPUT}|tokens in (?:the )?request", message)
    return bool(too_high and not names_input and re.search(f"{_CAP}|output tokens", message))


def highest_cap(message: str) -> int | None:
    beyond = figure((rf"{_N} \(exclusive",), message)
    return beyond - 1 if beyond else figure(_HIGHEST_CAP, message)


def figure(patterns: tuple[str, ...], text: str) -> int | None:
    """The number that the first matching pattern finds."""
    return next((int(found[1]) for pattern in patterns if (found := re.search(pattern, text))), None)
