"""Files as they are really saved, and as they break."""

import json
import pickle

import msgspec
import pytest

from foldline.cli.transcripts import TranscriptError, read_transcript

CALL = {"type": "tool_use", "id": "a", "name": "f", "input": {"z": {"y": 1, "x": [True, None]}, "a": "退款"}}
MESSAGES = [
    {"role": "user", "content": "one\u2028line", "meta": {"b": 1, "a": 2}},
    {"role": "assistant", "content": [CALL]},
]
LINES = "".join(json.dumps(message, ensure_ascii=False) + "\n" for message in MESSAGES)
GOOD = '{"role": "user", "content": "hi"}'


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "t").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_transcript(tmp_path / "t")

    return read


@pytest.mark.parametrize(
    "data",
    [
        "\ufeff" + LINES,
        LINES.replace("\n", "\r\n"),
        "\n \n" + LINES.replace("\n", "\n\n"),
        LINES.rstrip(),
        LINES.encode("utf-16"),
        "\n".join(json.dumps(message, sort_keys=True) for message in MESSAGES),
        "\ufeff" + json.dumps(MESSAGES, indent=2, sort_keys=True).replace("\n", "\r\n"),
    ],
    ids=["bom", "crlf", "blank lines", "no last newline", "utf-16", "key order", "indented"],
)
def test_how_a_file_was_saved_makes_no_difference(read, data):
    assert msgspec.json.encode(read(data)) == msgspec.json.encode(read(LINES))


@pytest.mark.parametrize("ending", [b"", b"\r\n"])
@pytest.mark.parametrize("escaped", [False, True])
def test_a_last_line_torn_at_any_byte_is_skipped_and_noted(read, ending, escaped):
    last = json.dumps(MESSAGES[1], ensure_ascii=escaped).encode()
    for length in range(1, len(last)):
        transcript = read(f"{GOOD}\n".encode() + last[:length] + ending)
        assert (len(transcript.messages), transcript.notes) == (1, ["Torn last line (line 2), skipped: 1"])


def test_lone_surrogates_are_replaced(read):
    (message,) = read(r'{"role": "assistant", "content": [{"type": "thinking", "thinking": "a\ud83d"}]}').messages
    assert message.parts[0].text == "a\ufffd"


@pytest.mark.parametrize(
    ("data", "line", "cause"),
    [
        (f'{GOOD}\n{{"role": "us\n{GOOD}', 2, "not valid JSON"),
        (f'{GOOD}\n\n{{"role": "user",\n{GOOD}', 3, "not valid JSON"),
        (f"{GOOD}\nnot json", 2, "not valid JSON"),
        (f'{GOOD}\n{{"role": "user",}}', 2, "not valid JSON"),
        (f"[\n{GOOD},\n{GOOD}\n{GOOD}\n]", 4, "not valid JSON"),
        (f"[\n{GOOD},\n{GOOD[:9]}", 3, "not valid JSON"),
        (f'{GOOD}\n{{"role": "user", "content": "caf\xe9"}}\n'.encode("latin-1"), 2, "UTF-8"),
        (f"{GOOD}\n42\n{GOOD}", 2, "not an object"),
        (f'{GOOD}\n{{"role": "wizard"}}', 2, "'wizard' is unknown"),
        (f'{{"a": "messages",\n"messages": [\n{GOOD},\n{{"role": "user", "content": 7}}]}}', 4, 'item 2, "content"'),
        ('{"type": "session"}\n{"type": "message", "message": []}', 2, '"message" must be an object'),
        (f'{GOOD}\n{{"role": "user", "x": {"[" * 101}{"]" * 101}}}', 2, "100 levels"),
        (f"{GOOD}\n{'[' * 200_000}", 2, "100 levels"),
        (f'{GOOD}\n{{"x": {"9" * 5000}}}', 2, "digits"),
        ('{"name": "package"}', 1, "Foldline reads"),
        ("[]", 0, "no messages"),
        ("", 0, "no messages"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_unreadable_file_is_refused_with_its_line(read, data, line, cause):
    with pytest.raises(TranscriptError, match=cause) as caught:
        read(data)
    assert caught.value.line == line
    assert not line or f"line {line}:" in str(caught.value)


def test_a_missing_or_oversized_file_is_refused(tmp_path):
    with pytest.raises(TranscriptError, match="No such file"):
        read_transcript(tmp_path / "t")
    with (tmp_path / "t").open("wb") as file:
        file.truncate(1_000_000_001)
    with pytest.raises(TranscriptError, match="limit is 1,000,000,000"):
        read_transcript(tmp_path / "t")


def test_the_error_survives_pickling(read):
    with pytest.raises(TranscriptError) as caught:
        read("not json")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.line) == (str(caught.value), 1)
