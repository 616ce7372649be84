"""Tool and output schemas, as servers get them."""

import json

import jsonschema
import pytest

from foldline.runtime import ToolSpec
from support.fake_anthropic import FakeAnthropic
from support.fake_calls import ask
from support.fake_chat import FakeChat
from support.fake_responses import FakeResponses
from support.fake_rules import check_schema
from support.fake_server import Refusal, require

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
HOSTED = [(FakeChat, "gpt-4o"), (FakeResponses, "gpt-6-luna"), (FakeAnthropic, "claude-opus-5-6")]


def having(required=True, /, **properties):
    return {"type": "object", "properties": properties, **({"required": list(properties)} if required else {})}


def tool(schema, name="act"):
    return ToolSpec(name, "Act.", json.dumps(schema))


def schema_in(body):
    described = body["tools"][0].get("function", body["tools"][0])
    return described.get("parameters") or described["input_schema"], described.get("strict", False)


def output_in(body):
    form = body.get("text") or body.get("output_config") or {}
    return (body.get("response_format", {}).get("json_schema") or form.get("format", {})).get("schema")


NODE = having(False, name=TEXT, children={"type": "array", "items": {"$ref": "#/$defs/Node"}})
AWKWARD = {  # A schema that servers refuse, a value that it allows, and one that it does not.
    "reference": ({**having(at={"$ref": "#/$defs/P"}), "$defs": {"P": having(x=NUMBER)}}, {"at": {"x": 1}}, {"at": {}}),
    "extended reference": (
        {**having(y=TEXT), "$ref": "#/$defs/P", "$defs": {"P": having(x=NUMBER)}},
        {"x": 1, "y": ""},
        {"x": "", "y": ""},
    ),
    "older reference": (
        {**having(at={"allOf": [{"$ref": "#/definitions/a~1b%20c"}]}), "definitions": {"a/b c": NUMBER}},
        {"at": 1},
        {"at": "x"},
    ),
    "pointer": (
        having(start=NUMBER, end={"$ref": "#/properties/start"}),
        {"start": 1, "end": 2},
        {"start": 1, "end": ""},
    ),
    "recursion": ({"$ref": "#/$defs/Node", "$defs": {"Node": NODE}}, {"children": [{"children": [{}]}]}, {"name": 1}),
    "recursion to the root": (having(False, next={"$ref": "#"}), {"next": {"next": {}}}, {"next": 1}),
    "enum": (having(size={"enum": ["s", "m"]}), {"size": "m"}, {"size": "l"}),
    "mixed enum": (having(size={"enum": ["s", 1, None, True]}), {"size": None}, {"size": 2}),
    "array": (having(rows={"type": "array"}), {"rows": [1, "a"]}, {"rows": 1}),
    "tuple": (
        having(pair={"type": "array", "prefixItems": [TEXT, NUMBER], "items": False}),
        {"pair": ["a", 1]},
        {"pair": ["a", 1, 2]},
    ),
    "union at the top": ({"oneOf": [having(op={"const": "a"}, x=TEXT), having(op={"const": "b"})]}, {"op": "b"}, {}),
    "nothing": ({}, {}, []),
    "properties named like keywords": (
        having(enum={"enum": [1]}, items=TEXT, **{"$ref": TEXT}),
        {"enum": 1, "items": "", "$ref": ""},
        {"enum": 1, "items": "", "$ref": 1},
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
async def test_a_schema_that_servers_refuse_is_sent_in_a_form_that_they_take_and_that_means_the_same(case):
    schema, valid, invalid = AWKWARD[case]
    with pytest.raises(Refusal):
        check_schema(schema)
    with FakeChat() as fake:
        await ask(fake.provider(), tools=[tool(schema)])
    sent = jsonschema.Draft202012Validator(schema_in(fake.requests[0])[0])
    assert sent.is_valid(valid) and not sent.is_valid(invalid)


@pytest.mark.parametrize(("server", "model"), HOSTED)
async def test_every_api_takes_them_all_at_once(server, model):
    with server(model=model) as fake:
        await ask(fake.provider(), tools=[tool(it[0], f"t{at}") for at, it in enumerate(AWKWARD.values())])
    assert (len(fake.requests), fake.refusals) == (1, [])


async def test_definitions_that_would_grow_exponentially_stay_references():
    definitions = {f"D{n}": having(a={"$ref": f"#/$defs/D{n + 1}"}, b={"$ref": f"#/$defs/D{n + 1}"}) for n in range(40)}
    schema = {**having(top={"$ref": "#/$defs/D0"}), "$defs": {**definitions, "D40": TEXT}}

    class Lenient(FakeChat):
        def check(self, body, headers):
            return 1

    with Lenient() as fake:
        await ask(fake.provider(), tools=[tool(schema)])
    assert schema_in(fake.requests[0])[0] == schema


@pytest.mark.parametrize(("server", "model"), HOSTED)
@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (having(city=TEXT, days={"type": "array", "items": having(n=NUMBER)}), True),
        (having(False, city=TEXT), False),
        (having(days={"type": "integer", "minimum": 1}), False),
        (having(tags={"type": "object", "additionalProperties": TEXT}), False),
        (having(anything={}), False),
    ],
)
async def test_a_tool_is_strict_only_if_that_changes_nothing_about_it(server, model, schema, strict):
    with server(model=model) as fake:
        await ask(fake.provider(), tools=[tool(schema)])
    sent, is_strict = schema_in(fake.requests[0])
    assert (is_strict, fake.refusals) == (strict, []) and (strict or sent == schema)


async def test_no_more_tools_are_strict_than_anthropic_allows():
    with FakeAnthropic(model="claude-opus-5") as fake:
        await ask(fake.provider(), tools=[tool(having(x=TEXT), f"t{n}") for n in range(25)])
    assert sum("strict" in it for it in fake.requests[0]["tools"]) == 20 and fake.refusals == []


@pytest.mark.parametrize(("server", "model"), HOSTED)
async def test_an_output_schema_is_native_for_that_request_alone(server, model):
    wanted, memo = having(False, kind={"enum": ["pear"]}, age={"type": "integer", "minimum": 0, "default": 1}), {}
    with server(model=model) as fake:
        provider = fake.provider()
        for schema in (json.dumps(wanted), None, '{"type":"array","items":{"type":"string"}}'):
            await ask(provider, output_schema=schema, tools=[tool(having(x=TEXT))], memo=memo)
    native, *others = map(output_in, fake.requests)
    assert (native["required"], others, fake.refusals) == (["kind", "age"], [None, None], [])


@pytest.mark.parametrize(
    ("vendor", "without_tools"), [("ollama", True), ("mistral", True), ("deepseek", False), (None, False)]
)
async def test_native_output_never_keeps_a_model_from_calling_its_tools(vendor, without_tools):
    with FakeChat(vendor=vendor) as fake:
        for tools in ([], [tool(having(x=TEXT))]):
            await ask(fake.provider(), output_schema=json.dumps(having(x=TEXT)), tools=tools)
    assert ([bool(output_in(body)) for body in fake.requests], fake.refusals) == ([without_tools, False], [])


async def test_a_gateway_that_refuses_strict_tools_and_native_output_gets_the_plain_forms():
    def script(body):
        require("response_format" not in body, "Unknown parameter: 'response_format'.")
        require(not schema_in(body)[1], "tools.0.strict: Extra inputs are not permitted")
        return "OK"

    with FakeChat(script, model="gpt-4o") as fake:
        provider = fake.provider()
        for _ in range(2):
            await ask(provider, output_schema=json.dumps(having(x=TEXT)), tools=[tool(having(x=TEXT))])
    assert (len(fake.refusals), len(fake.requests)) == (2, 4)
