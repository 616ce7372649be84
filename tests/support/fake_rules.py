"""What hosted services refuse beyond their wire format. It is written apart from the providers' table, to check it."""

import json
import re

from .fake_server import require

_OPENAI_REASONS = r"gpt-5(-mini|-nano)?$|gpt-5\.[56]|gpt-6|o[34]"
_CLAUDE_WITHOUT_SAMPLING = r"claude-([a-z]+-5|opus-4-[78])"
_NOT_IN_STRICT = {"default", "oneOf", "allOf", "not", "minimum", "maximum", "uniqueItems", "prefixItems"}


def subschemas(schema):
    yield schema
    inner = [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        inner += schema.get(key, ())
    for each in inner:
        if isinstance(each, dict):
            yield from subschemas(each)


def check_schema(schema, strict=False):
    """A server that would only show the model `{}` for a reference refuses it here, so that a test notices."""
    require(schema.get("type") == "object" and "properties" in schema, "The parameters must be an object.")
    require(not schema.keys() & {"anyOf", "oneOf", "allOf"}, "The parameters cannot be a union at the top level.")
    for node in subschemas(schema):
        require("$ref" not in node, "A reference cannot be followed.")
        require("enum" not in node or "type" in node, "An enum must have a type.")
        require(node.get("type") != "array" or isinstance(node.get("items"), dict), "An array is missing its items.")
        if strict:
            require(not node.keys() & _NOT_IN_STRICT, f"Keywords are not permitted: {node.keys() & _NOT_IN_STRICT}")
            require(node.keys() & {"type", "anyOf"}, "Each value must have a type.")
        if strict and node.get("type") == "object":
            require(node.get("additionalProperties") is False, "'additionalProperties' must be false.")
            require(set(node["required"]) == set(node["properties"]), "'required' must name every property.")


def check_openai_settings(body, effort):
    model = body["model"]
    if re.match(r"gpt-\d", model):
        require("top_k" not in body, "Unknown parameter: 'top_k'.")
    if model.startswith("gpt-4"):
        require(not effort and "reasoning" not in body, "Unsupported parameter: 'reasoning.effort'.")
    elif re.match(r"gpt-[56]|o[34]", model) and (effort != "none" if effort else re.match(_OPENAI_REASONS, model)):
        for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty", "stop", "max_tokens"):
            require(name not in body, f"Unsupported parameter: '{name}' is not supported with this model.")
    if re.match(r"gpt-6(-astra|\.[23])", model):
        require(effort not in ("none", "minimal"), f"Unsupported value: '{effort}' is not supported with this model.")


def check_claude_settings(body, version):
    model, sampling = body["model"], body.keys() & {"temperature", "top_p", "top_k"}
    if version == "2026-10-21" or re.match(_CLAUDE_WITHOUT_SAMPLING, model):
        require(not sampling, f"`{min(sampling, default='')}` is deprecated for this model.")
    if body.get("thinking", {}).get("type") in ("enabled", "adaptive"):
        require(body.get("temperature", 1) == 1, "`temperature` may only be set to 1 when thinking is enabled.")
    require(not {"temperature", "top_p"} <= sampling, "`temperature` and `top_p` cannot both be specified.")
    if model.startswith("claude-haiku-4"):
        require("effort" not in body.get("output_config", {}), "This model does not support the effort parameter.")
        require(body.get("thinking", {}).get("type") != "adaptive", "adaptive thinking is not supported on this model")
    if body.get("thinking", {}).get("type") == "disabled":
        require(len(body["thinking"]) == 1, "thinking.disabled: Extra inputs are not permitted")
    require(sum("strict" in tool for tool in body.get("tools", ())) <= 20, "Too many strict tools.")


def check_chat_vendor(body, vendor):
    parts = [part for it in body["messages"] if isinstance(it.get("content"), list) for part in it["content"]]
    known = {"text", "image_url", "thinking", "document_url" if vendor == "mistral" else "file"}
    require(all(part["type"] in known for part in parts), "Input tag found using 'type' does not match any expected.")
    if vendor == "mistral":
        require(not body.keys() & {"seed", "stream_options"}, "Extra inputs are not permitted")
    if vendor in ("groq", "deepseek", "gemini"):
        require(not body.keys() & {"prompt_cache_key", "cache_control"}, "A property is unsupported.")
    if vendor == "deepseek":
        require("response_format" not in body, "This response_format type is unavailable now")
    if vendor in ("groq", "mistral", "ollama"):
        require(not ("response_format" in body and "tools" in body), "json mode cannot be combined with tool calling")
    if vendor == "gemini":
        both = "reasoning_effort" in body and "thinking_config" in json.dumps(body.get("extra_body"))
        require(not both, "Expected one of either `reasoning_effort` or custom `thinking_config`; found both.")
