"""The bodies written here follow vendors' reported wordings, with other figures. Their kinds are model-labelled."""

# ruff: noqa: E501
import json
from email.utils import formatdate
from pathlib import Path

import pytest

from foldline.providers import classify_error


def error(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


def test_every_body_in_the_corpus_leads_to_the_right_action(corpus):
    cases = [json.loads(line) for line in (corpus / "provider-errors.jsonl").read_text().splitlines()]
    assert len(cases) == 45
    for case in cases:
        found = classify_error(case["status"], case["body"])
        assert found.kind == case["kind"], case
        if case["overflow"] or case["kind"] == "bytes":
            assert found.window == case.get("window"), case


@pytest.mark.parametrize(
    ("message", "window", "prompt"),
    [
        ("Prompt contains 40000 tokens and 0 draft tokens, too large for model with 32768 maximum context length", 32768, 40000),
        ("This endpoint's maximum context length is 8192 tokens. However, you requested about 9100 tokens (9100 of text input).", 8192, 9100),
        ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", 8192, 9000),
        ("Input length (9000) exceeds model's maximum context length (8192).", 8192, 9000),
        ("Input length 9000 exceeds the maximum allowed input length of 8192 tokens.", 8192, 9000),
        ("The decoder prompt (length 9000) is longer than the maximum model length of 8192.", 8192, 9000),
        ("Invalid request: Your request exceeded model token limit: 262144 (requested: 291351)", 262144, None),
        ("Range of input length should be [1, 30720]", 30720, None),
        ("The prompt is too long: 9000, model maximum context length: 8191", 8191, 9000),
        ("prompt is too long: 210,500 tokens > 200,000 maximum", 200000, 210500),
        ("too many tokens: total number of tokens in the prompt cannot exceed 4081 - received 5000.", 4081, None),
        ("Please reduce the length of the messages or completion. Current length is 9000 while limit is 8192", 8192, None),
        ("Input validation error: `inputs` must have less than 4096 tokens. Given: 5000", 4096, None),
        ("Request body too large for gpt-4o model. Max size: 8000 tokens.", 8000, None),
        ("Prompt has 9000 tokens, but the configured context size is 8192 tokens", 8192, 9000),
        ("The input token count is 9000 but model only supports up to 8192.", 8192, 9000),
        ("This model supports a maximum of 8192 tokens but the request has 9000", 8192, 9000),
        ("The estimated number of input and maximum output tokens (9000) exceeded this model context window limit (8192).", 8192, None),
        ("tokens in request more than max tokens allowed", None, None),
        ("prompt_is_too_long", None, None),
        ("context_exceeded", None, None),
        ("the input length exceeds the context length", None, None),
        ("Your conversation is too long for this model.", None, None),
        ("Context window is full.", None, None),
        ("Prompt too long", None, None),
        ("Total tokens of image and text exceed max message tokens.", None, None),
        ("model_context_window_exceeded", None, None),
        ("Input tokens exceed the limit by 512 tokens", None, None),
        ("输入长度超过了模型的上下文限制", None, None),
    ],
)  # fmt: skip
@pytest.mark.parametrize("status", [200, 400, 413, 500])
def test_an_overflow_is_known_by_its_kind_of_wording_under_any_status(status, message, window, prompt):
    found = classify_error(status, error(message))
    assert (found.kind, found.window, found.prompt_tokens) == ("context", window, prompt)


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "maximum context length is 8192 tokens. You requested 9000 tokens (5000 of text input, 4000 in the output)", "input_plus_output"),
        (400, "max_tokens is too large: 99999. This model supports at most 16384 completion tokens", "max_tokens"),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", "max_tokens"),
        (400, "Invalid 'max_output_tokens': integer above maximum value. Expected a value <= 8192.", "max_tokens"),
        (400, "Invalid 'messages[1].content': string too long. Expected a string with maximum length 10485760.", "bytes"),
        (400, "Token quota exceeded", "rate_limit"),
        (400, "Range of max_tokens should be [1, 8192]", "max_tokens"),
        (400, "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` is less than the `context_window` for this model", "max_tokens"),
        (400, "The maximum tokens you requested exceeds the model limit of 4096.", "max_tokens"),
        (400, "`max_tokens` must be greater than `thinking.budget_tokens`.", "bad_request"),
        (400, "Unsupported parameter: 'max_tokens' is not supported with this model.", "bad_request"),
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000.", "exceeds_rate_allowance"),
        (429, "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 4500.", "rate_limit"),
        (429, "You exceeded your current quota, please check your plan and billing details. Please retry in 9s.", "rate_limit"),
        (400, "Too many tokens per day, please wait before trying again.", "rate_limit"),
        (200, "Rate limit exceeded: too many input tokens", "rate_limit"),
        (429, "enforced_spend_limit_reached", "billing"),
        (400, "Your credit balance is too low to access the API.", "billing"),
        (401, "Your token has exceeded its lifetime", "auth"),
        (403, "Access token limit exceeded for this user", "auth"),
        (400, "API key not valid. Please pass a valid API key.", "auth"),
        (400, "messages.1.content.0: Invalid `signature` in `thinking` block.", "thinking"),
        (400, "Item 'rs_1' of type 'reasoning' was provided without its required following item.", "thinking"),
        (400, "The encrypted content gAAA could not be verified.", "thinking"),
        (400, "registry.ollama.ai/library/gemma3:4b does not support tools", "tools_unsupported"),
        (404, "No endpoints found that support tool use.", "tools_unsupported"),
        (500, "tools param requires --jinja flag", "tools_unsupported"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice', "tools_unsupported"),
        (400, "Function tools with reasoning_effort are not supported for gpt-6 in /v1/chat/completions.", "bad_request"),
        (400, "messages.0.content.1.image.source.base64: image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes", "bytes"),
        (400, "Request payload size exceeds the limit: 20971520 bytes.", "bytes"),
        (400, "Invalid 'messages[3].tool_calls[0].id': string too long. Expected a string with maximum length 40.", "bad_request"),
        (400, "Invalid 'tools': array too long. Expected an array with maximum length 128.", "bad_request"),
        (504, "context deadline exceeded", "capacity"),
        (500, "Request failed: deadline exceeded (context canceled)", "capacity"),
        (503, "Loading model", "capacity"),
        (200, "Something broke.", "capacity"),
        (404, "The model `gpt-9` does not exist.", "bad_request"),
    ],
)  # fmt: skip
def test_a_look_alike_is_not_taken_for_an_overflow(status, message, kind):
    assert classify_error(status, error(message)).kind == kind


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 99999. This model supports at most 8192 completion tokens, whereas you provided 99999.",
        "max_tokens: 99999 > 8192, which is the maximum allowed number of output tokens for this model",
        "`max_tokens` must be less than or equal to `8192`, which is less than the `context_window` for this model",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
    ],
)  # fmt: skip
def test_a_stated_output_limit_is_read_and_not_taken_for_the_window(message):
    found = classify_error(400, error(message))
    assert (found.max_output_tokens, found.window) == (8192, None)


def test_other_vendors_wordings_give_their_kind_and_the_limit_that_they_state():
    """The file mixes reported wordings with variants and look-alikes that were written for this test."""
    for line in Path(__file__).with_name("wordings.jsonl").read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        found = classify_error(case["status"], error(case["message"]))
        assert (found.kind, found.max_output_tokens or found.window) == (case["kind"], case["limit"]), case


def test_an_error_wrapped_by_a_gateway_is_read_through():
    inner = error("prompt is too long: 300 tokens > 200 maximum")
    found = classify_error(400, error("Provider returned error", metadata={"raw": inner}))
    assert (found.kind, found.window) == ("context", 200)


def test_the_users_own_words_in_an_error_decide_nothing():
    failed = {"instructions": "Explain: prompt is too long", "error": {"code": "server_error", "message": "Oops"}}
    assert classify_error(200, json.dumps({"type": "response.failed", "response": failed})).kind == "capacity"
    echo = {"detail": [{"msg": "Field required", "input": {"content": "rate limit exceeded"}}]}
    assert classify_error(422, json.dumps(echo)).kind == "bad_request"


@pytest.mark.parametrize(
    "body", ["", "null", "[" * 100_000, "<html>Bad Gateway</html>", '"\\ud800"', "9" * 9000], ids=len
)
def test_any_body_at_all_gives_a_short_printable_error(body):
    found = classify_error(502, body)
    assert found.kind == "capacity"
    assert str(found).encode().startswith(b"HTTP 502: ")
    assert len(str(found)) < 1100


@pytest.mark.parametrize(
    ("headers", "message", "seconds"),
    [
        ({"retry-after": "7"}, "", 7),
        ({"retry-after": "7", "retry-after-ms": "250"}, "", 0.25),
        ({"retry-after": formatdate(0, usegmt=True)}, "", 0),
        ({"retry-after": "nan"}, "", None),
        ({}, "Please try again in 1m2.5s.", 62.5),
        ({}, "Please try again in 20ms.", 0.02),
    ],
)
def test_the_servers_delay_is_read_from_headers_or_words(headers, message, seconds):
    assert classify_error(429, error(message), headers).retry_after == seconds
