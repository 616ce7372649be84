import pytest

from foldline.runtime.secrets import mask_secrets

RANDOM = "Zq8" + "x7Kp2" * 7  # Tokens are put together here, so that no scanner takes this file for a leak.
BEGIN, END = "-----BEGIN RSA PRIVATE" + " KEY-----", "-----END RSA PRIVATE" + " KEY-----"


@pytest.mark.parametrize(
    "marked",
    [
        "401 for url 'https://weather.invalid/now?appid=«made0up0key0123»'",
        "with url: /now?city=Oslo&k=«abc123def»&page=2&pin=«12» (Caused by a timeout)",
        "See https://x.invalid/a?flag&sig=«a%2Fb».",
        "https://x.invalid/cb#access_token=«abc123»&state=1",
        "postgresql://app:«hunter2»@db:5432/shop",
        "redis://:«p@ss/w»@cache",
        f"https://«{RANDOM}»@git.invalid/repo.git",
        "Authorization: Bearer «abc.def»\nAccept: */*",
        "{'authorization': 'Basic «dXNlcjpwdw==»', 'accept': 'json'}",
        "[(b'x-api-key', b'«abc123»'), (b'host', b'x')]",
        'curl -H "Proxy-Authorization: «abc123»" -u me:«pw» x',
        "Set-Cookie: «sid=abc; Path=/»\nDate: today",
        "sent bearer «abc123def456» twice",
        '{"password": "«two words»", "user": "me", "accessToken":"«a\\"b»"}',
        '"{\\"client_secret\\": \\"«abc»\\"}"',
        "DB_PASSWORD=«hunter2» AWS_SECRET_ACCESS_KEY=«wJal/K7+x» run",
        f"MAILER_KEY=«{RANDOM}»",
        "password: «swordfish»\nport: 5432",
        "connect(user='me', password='«pw»', token=«abc123»)",
        "Server=db;User Id=sa;Pwd=«a&b!»;AccountKey=«abc+/==»;Encrypt=yes",
        "X-Auth-Token: «abcdefghij»",
        "Illegal header value b'Bearer «abcdefghijkl»\\n', Basic «dXNlcjpwYXNzd29yZA==»",
        f"{{'key': '«{RANDOM}»'}} key=«made0up0key0123»",
        "tool --password «pw» --verbose",
        f"Incorrect API key provided: «{RANDOM}».",
        "https://hooks.slack.com/services/«T0/B0/abc»",
        f"https://api.telegram.org/bot«1234567:{RANDOM}»/getMe",
        *(f"İ got «{prefix}{RANDOM}», sadly" for prefix in ("sk-", "sk-ant-api03-", "ghp_", "xoxb-", "AIza", "hf_")),
        "«AKIA" + "A1" * 8 + "»",
        f"«eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}»",
        f"a «{BEGIN}\nProc-Type: 4\n{RANDOM}\n{END}» b",
        f"a «{BEGIN}\\n{RANDOM}\\n{RANDOM}» [cut off]",
    ],
)
def test_a_credential_is_masked_and_nothing_else(marked):
    pieces = marked.replace("»", "«").split("«")
    masked = "".join("[redacted]" if place % 2 else piece for place, piece in enumerate(pieces))
    assert mask_secrets("".join(pieces)) == masked
    assert mask_secrets(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "commit 690a03b5c1f2e4d6a8b0c2e4f6a8b0c2d4e6f8a0, id 123e4567-e89b-12d3-a456-426614174000",
        "toolu_01A09q90qw90lq917835lq9 call_Zq8x7Kp2x7Kp2x7Kp2x7Kp2",
        "/srv/task-runner-configuration2024/sk-learn-pipeline-notes/token.py:12: PWD=/home/me/shop",
        "https://x.invalid:8080/@me/a?page=2&q=long+words&id=1234567 ssh://git@x.invalid/a",
        f"cache_key={RANDOM} key=reports/2024/q1.csv key: order-2024-01-02-north monkey={RANDOM}",
        "max_tokens=100, sort_key=name, primary_key: id, KeyError: 'token'",
        "def login(password: str, token: str | None = None): return call(api_key=api_key, token=self.token)",
        "password = os.environ['PASSWORD']; TOKEN=$TOKEN; secret: ${SECRET}",
        "Unexpected token: else. The bearer authentication failed. password: required",
        "if token == other: fields = ('token', 'type')",
        "",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask_secrets(text) == text
