"""Masks credentials in text that was not written to be kept, such as an exception's message.

A credential is recognised by where it stands (in a URL, after a header's or a setting's name) or by a shape that its
issuer gives it. Looking random is not enough, since ids and hashes look random too.

Every pattern starts with a literal, which `re` finds much faster than a choice of words, and none can fail after
reading far. So the cost is linear in the text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

MASK = "[redacted]"

_Span = tuple[int, int]


def mask_secrets(text: str) -> str:
    """Replace each credential in `text` with `[redacted]`, and leave the rest as it is.

    It finds passwords and query values in URLs, authorization and cookie values, settings with names such as
    `password` or `api_key` (in JSON, YAML, connection strings and command lines), tokens with a well-known prefix, and
    private keys. A secret with neither a telling name nor a telling shape is not found.

    Args:
        text: Any text. Masking it a second time changes nothing.

    Returns:
        The masked text.
    """
    # One character for each of the text's, so that a place in one is the same place in the other.
    lower = text.lower() if text.isascii() else text.encode("ascii", "replace").decode().lower()
    spans = [*_in_urls(text), *_named(lower), *_placed(lower), *_shaped(text)]
    if not spans:
        return text
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


# URLs

_USER_INFO = re.compile(r"://([^\s/:@\"'<>]{0,256}+)(?::(?!\d+[/?#,])((?:(?!://)[^\s\"<>]){1,256}))?@(?=[\w\[/%])")
_QUERY = re.compile(r"\?(?:[\w.%-]{1,64}+&){0,8}+[\w.%\[\]-]{1,64}+=[^\s\"'<>`\\]*+")
_PARAMETER = re.compile(r"[?&#;]([\w.%\[\]-]++)=([^&#]*+)")
_SECRET_PARAMETER = re.compile("key|token|secret|pass|pw|auth|sig|code|pin|otp|session|sid|appid")
# A service may call its key anything, so the list is of the names that are safe to show.
_HARMLESS_PARAMETER = re.compile(
    "q|query|search|filter|fields|include|sort|order|page|per_page|page_size|limit|offset|count|id|name|type|format"
    "|lang|locale|units|city|date|from|to|since|until|status|tab|ref|branch|path|v|version|api-version|alt|sslmode"
)
_SHORTEST_UNNAMED_SECRET = 6
_SHORTEST_TOKEN_AS_USER = 20  # Longer than account names such as `git` or `postgres`.


def _in_urls(text: str) -> Iterator[_Span]:
    for found in _USER_INFO.finditer(text):
        if found[2]:
            yield found.span(2)  # Up to the last `@`, since people leave one in a password unescaped.
        elif len(found[1]) >= _SHORTEST_TOKEN_AS_USER:
            yield found.span(1)
    for query in _QUERY.finditer(text):
        for found in _PARAMETER.finditer(text, *query.span()):
            name, value = found[1].lower(), found[2].rstrip(".,:;)]}")
            if not value or found[2].startswith(MASK) or (_HARMLESS_PARAMETER.fullmatch(name) and "=" not in value):
                continue
            if len(value) >= _SHORTEST_UNNAMED_SECRET or _SECRET_PARAMETER.search(name):
                yield found.start(2), found.start(2) + len(value)


# Values after a telling name

# An unclosed quote runs to the end of its line. `\"` opens a value in JSON that is itself inside a string.
_QUOTED = (
    r"""b?"(?P<double>(?:[^"\\\n]|\\.)*+)|b?'(?P<single>(?:[^'\\\n]|\\.)*+)|\\"(?P<escaped>(?:[^\\\n]|\\[^"\n])*+)"""
)
_SEPARATOR = r"""(?P<separator>\\?["']?\]?[ \t]{0,16}(?:=>|:=|=(?!=)|:(?!:))[ \t]{0,16}|["'],[ ]?(?=b?["']))"""
_WORD = r"""\{(?P<braced>[^\s{}"';]++)\}(?=;)|(?P<bare>(?:[^\s"'`;&\\]|&(?!\w{1,32}=)(?=\w))++)"""
_LINE = r"""(?P<bare>(?:[^\r\n"'\\]|(?<==)"[^\r\n"]{0,256}")++)"""
_SETTING_NAMES = (
    r"pass(?:word|wd|phrase|code|(?<=[_.-]pass))",
    r"pwd",
    r"secret(?:[_-]?key[_-]?base)?",
    r"token",
    r"credentials?",
    r"key(?:(?<=apikey)|(?<=appkey)|(?<=accesskey)|(?<=secretkey)|(?<=accountkey)|(?<=privatekey)|(?<![a-z]key))",
    r"signature(?<=accesssignature)",
    r"auth(?<=[_\"']auth)",
)
_NAMED = [
    *(re.compile(f"(?P<setting>{name}){_SEPARATOR}(?:{_QUOTED}|{_WORD})") for name in _SETTING_NAMES),
    *(re.compile(f"(?P<header>{name}){_SEPARATOR}(?:{_QUOTED}|{_LINE})") for name in ("authorization", "cookies?")),
]
# Most names that end in `key` are a table's or a cache's. These are not.
_SECRET_KEY = re.compile(
    r"(?:api|app|access|secret|account|private|auth|license|subscription|signing|encryption|master|client)[_ -]?$"
)
# Any other is masked only if its value looks random, as in MAILER_KEY=…, and it is none of these.
_PLAIN_KEY = re.compile(r"(?:cache|idempotency|public|object|row|primary|partition|sort|foreign)[_ -]$")
_SCHEME = re.compile(r"(?:bearer|basic|digest|token|negotiate|ntlm|apikey|bot) +")
# What stands after such a name in code, in a template or in a sentence.
_NO_SECRET = re.compile(
    r"(?:str|string|bytes|int|bool|none|null|nil|undefined|true|false|yes|no|required|missing|invalid|expired|denied"
    r"|field|the|not|must|is|async|await|new|include|same-origin|\*+|\W{1,3}|\$[a-z_]+|\$?\{.*|<.*>|\[redacted.*)\W{0,3}"
)
_CODE = re.compile(r"[a-z_][\w.]*+(?:[(\[]|(?<=password)$|(?<=token)$|(?<=key)$|(?<=secret)$)|\$\(|[~.]?/[a-z_.-]++/")
_LONG_CODE = re.compile(r"[a-z\d+/=]{32,}")  # Hexadecimal or base64. After a bare `key` it may be a hash or a path.
_RANDOM = re.compile(r"(?=\D*\d)(?=[^g-z]*[g-z])(?!.*[_-].*[_-].*[_-])[\w+=-]{15,}$")


def _named(lower: str) -> Iterator[_Span]:
    for pattern in _NAMED:
        at = 0
        while found := pattern.search(lower, at):
            span = _secret_after(found)
            if span:
                yield span
            # A value that is spared may hold a setting of its own, but a long one is not read again for each.
            at = found.end() if span or len(found[0]) > 256 else found.end("separator")


def _secret_after(found: re.Match[str]) -> _Span | None:
    """The place of the credential in a name and its value, if it holds one."""
    name, form = found[1], found.lastgroup or "bare"
    start, value = found.start(form), found[form]
    if form == "bare":
        value = value if value.startswith(MASK) else value.rstrip(" ,.)]}")
        if _CODE.match(value):
            return None
    if found.re.groupindex.get("header") and (scheme := _SCHEME.match(value)):
        start, value = start + scheme.end(), value[scheme.end() :]
    if not value or _NO_SECRET.fullmatch(value):
        return None
    before = found.string[max(found.start() - 16, 0) : found.start()]
    if name == "key" and not _is_secret_key(before, value):
        return None
    # "Unexpected token: else" is a sentence, and ("token", "type") is a list of names.
    is_loose = "," in found["separator"] or (form == "bare" and found["separator"].strip() == ":")
    if is_loose and value.isalpha() and ("," in found["separator"] or (name == "token" and before.endswith(" "))):
        return None
    return start, start + len(value)


def _is_secret_key(before: str, value: str) -> bool:
    is_random = _RANDOM.match(value) or (before.endswith("_") and _LONG_CODE.fullmatch(value))
    return bool(_SECRET_KEY.search(before) or (is_random and not _PLAIN_KEY.search(before)))


# Values in a telling place, with no `=` or `:`

_PLACED = [
    re.compile(pattern)
    for pattern in (
        r"bearer +(?!authenticat|authoriz|credential|token\b|[a-z]{1,8}[.\s])([\w.~+/=-]{7,}[\w=])",
        r"basic +([a-z0-9+/]{10,512}+={1,2})(?![\w\"'{\[])",
        r"--(?:[a-z]{1,16}-)?(?:password|passwd|token|secret|api-?key|secret-key) +[\"']?([^\s\"'$<\[-][^\s\"']*+)",
        r"curl [^\n]{0,200}?(?:-u|--user) +[\"']?[^\s:]{0,64}:([^\s\"'$\[][^\s\"']*+)",
        r"<(?:password|secret|token|api_?key)>([^<\n]{1,256})</",
        r"hooks\.slack\.com/services/([\w/]++)",
        r"discord(?:app)?\.com/api/webhooks/\d++/([\w-]++)",
        r"/bot(\d{6,16}:[\w-]{30,})",
        # As services word a refusal: "Incorrect API key provided: …"
        *(
            name + r"(?: provided| is| was)?:? [\"']?(?=[a-z_-]{0,32}\d)([\w+=-]{16,})(?![./]\w)"
            for name in ("api key", "token", "secret", "password")
        ),
    )
]


def _placed(lower: str) -> Iterator[_Span]:
    for pattern in _PLACED:
        for found in pattern.finditer(lower):
            yield found.span(1)


# Tokens that their issuers mark

_TOKENS = [
    re.compile(rf"{prefix}(?<![A-Za-z0-9]{prefix}){rest}")
    for prefix, rest in (
        # OpenAI, Anthropic and compatible services. A name such as sk-learn-pipeline-notes has no long unbroken run.
        ("sk-", r"(?:[\w-]{0,24}?[A-Za-z0-9]{16}|(?:ant|proj|live|test|or)-[\w-]{8})[\w-]*+"),
        ("sk_", r"(?:(?:live|test)_[A-Za-z0-9]{8}|[A-Za-z0-9]{24})\w*+"),  # Stripe
        ("rk_", r"(?:live|test)_\w{8,}"),
        ("whsec_", r"[\w+/=]{16,}"),
        ("gh", r"[pousr]_[A-Za-z0-9]{20,}"),  # GitHub
        ("github_pat_", r"\w{20,}"),
        ("glpat-", r"[\w-]{16,}"),  # GitLab
        ("xox", r"[abeprs]-[\w-]{10,}"),  # Slack
        ("xapp-", r"\d-[\w-]{10,}"),
        ("AKIA", r"[A-Z0-9]{16}\b"),  # AWS
        ("ASIA", r"[A-Z0-9]{16}\b"),
        ("AIza", r"[\w-]{30,}"),  # Google
        ("ya29", r"\.[\w.-]{20,}"),
        ("GOCSPX-", r"[\w-]{20,}"),
        ("hf_", r"[A-Za-z0-9]{30,}"),  # Hugging Face
        ("gsk_", r"[A-Za-z0-9]{20,}"),  # Groq
        ("xai-", r"[A-Za-z0-9]{20,}"),
        ("npm_", r"[A-Za-z0-9]{30,}"),
        ("pypi-", r"AgE[\w-]{20,}"),
        ("SG", r"\.[\w-]{16,32}\.[\w-]{16,}"),  # SendGrid
    )
]
_WEB_TOKEN = re.compile(r"eyJ(?<![\w-]eyJ)[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+")
# A block that was cut off before its END line stops where its base64 does.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY[A-Z ]{0,8}-----"
    r"(?:(?:(?!-----)[\s\S])*+-----END [A-Z ]{0,48}-----|(?:(?:\s|\\[nr])*+[A-Za-z0-9+/=]{16,}+)++)"
)


def _shaped(text: str) -> Iterator[_Span]:
    for pattern in (*_TOKENS, _WEB_TOKEN, _PRIVATE_KEY):
        for found in pattern.finditer(text):
            yield found.span()
