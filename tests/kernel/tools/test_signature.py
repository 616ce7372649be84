import collections
import dataclasses
import datetime
import enum
import functools
import inspect
import ipaddress
import json
import subprocess
import sys
import threading
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, NotRequired, Optional, Unpack

import annotated_types
import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field
from typing_extensions import TypeAliasType, TypedDict

from foldline.kernel import Agent, ToolContext, tool
from support.model import Model, call, kernel_for, read
from support.tool_calls import result_of, results_of, schema_of

pytestmark = pytest.mark.anyio


@dataclasses.dataclass
class Plain:
    x: int


@dataclasses.dataclass
class Other:
    y: int


class Struct(msgspec.Struct):
    x: int


class Pydantic(BaseModel):
    x: int


class Exact(BaseModel, strict=True):
    x: int


class Post(BaseModel):
    how: Literal["post"]


class Pickup(BaseModel):
    how: Literal["pickup"]
    locker: int


class Tree(BaseModel):
    branches: list["Tree"] = []


@dataclasses.dataclass
class Bounded:
    x: Annotated[int, Field(ge=1)]


@pydantic.dataclasses.dataclass
class Checked:
    x: int = Field(ge=1)


class Filters(TypedDict):
    size: Annotated[int, annotated_types.Gt(0)]
    colour: NotRequired[str]


class Cabin(enum.Enum):
    ECONOMY = "economy"


def taking(kind):
    def take(value: kind): ...

    return tool(take)


def test_a_tool_is_described_by_its_signature_and_docstring():
    def book(context: ToolContext, city: str, seats: int = 1, cabin: Literal["economy", "first"] = "economy"):
        """Book a flight.

        Args:
            city: Where to.
        """

    spec = tool(book).spec
    schema = json.loads(spec.schema)
    assert (spec.name, spec.description, schema["required"]) == ("book", "Book a flight.", ["city"])
    assert list(schema["properties"]) == ["city", "seats", "cabin"]
    assert schema["properties"]["city"] == {"type": "string", "description": "Where to."}


def test_a_plain_schema_keeps_the_bytes_that_stored_sessions_hold():
    def find(where: Path, near: Pydantic, tags: Annotated[list[str], "Any."] = (), limit: int = 5, **passed_on): ...

    assert tool(find).spec.schema == (
        '{"type":"object","properties":{"where":{"type":"string"},"near":{"properties":{"x":{"title":"X",'
        '"type":"integer"}},"required":["x"],"title":"Pydantic","type":"object"},"tags":{"description":"Any.",'
        '"type":"array","items":{"type":"string"}},"limit":{"type":"integer","default":5}},'
        '"required":["where","near"],"additionalProperties":false}'
    )


def test_a_mistake_in_the_tools_shows_when_the_agent_is_made():
    def odd(lock: threading.Thread): ...

    with pytest.raises(TypeError, match="odd cannot be a tool"):
        Agent(Model(), tools=[odd])
    with pytest.raises(ValueError, match="already a tool named 'read'"):
        Agent(Model(), tools=[read, read])
    with pytest.raises(TypeError, match="no option 'needs_aproval'"):
        tool(needs_aproval=True)
    with pytest.raises(TypeError, match=r"functools\.wraps"):
        tool(lambda *args, **kwargs: None, name="wrapper")


@pytest.mark.parametrize(
    "kind",
    [
        Callable[[], int],
        "Undefined",
        list["Undefined"],  # noqa: F821
        Annotated[list[Struct], Field(min_length=1)],
        type("RunContext", (), {"__module__": "pydantic_ai.tools"}),
    ],
)
def test_a_type_that_cannot_be_honoured_is_refused(kind):
    with pytest.raises(TypeError, match="take cannot be a tool"):
        taking(kind)


@pytest.mark.parametrize(
    ("kind", "good", "parsed", "bad"),
    [
        (Annotated[int, Field(ge=1)], 1, 1, -40),
        (Annotated[int, Field(ge=1)] | None, None, None, 0),
        (list[Annotated[str, Field(max_length=1)]], ["a"], ["a"], ["ab"]),
        (TypeAliasType("Count", pydantic.PositiveInt), 1, 1, 0),
        (Annotated[str, AfterValidator(str.upper)], "a", "A", {}),
        (Annotated[int, msgspec.Meta(ge=1)], 1, 1, 0),
        (pydantic.HttpUrl, "https://a.invalid", pydantic.HttpUrl("https://a.invalid"), "a"),
        (pydantic.SecretStr, "a", pydantic.SecretStr("a"), {}),
        (Post | Pickup, {"how": "post"}, Post(how="post"), {"how": "pickup"}),
        (Annotated[Post | Pickup, Field(discriminator="how")], {"how": "post"}, Post(how="post"), {}),
        (Plain | Other, {"y": 1}, Other(1), {}),
        (Tree, {"branches": [{}]}, Tree(branches=[Tree()]), {"branches": [1]}),
        (Bounded, {"x": 1}, Bounded(1), {"x": 0}),
        (Checked, {"x": 1}, Checked(1), {"x": 0}),
        (Filters, {"size": 1}, {"size": 1}, {"size": 0}),
        (collections.deque[int], [1], collections.deque([1]), ["a"]),
        (ipaddress.IPv4Address, "192.0.2.1", ipaddress.IPv4Address("192.0.2.1"), "a"),
        (Literal[0.5, True], 0.5, 0.5, 2),
        (datetime.date, "2020-01-02", datetime.date(2020, 1, 2), "today"),
        (datetime.date, "2020-01-02T00:00:00Z", datetime.date(2020, 1, 2), "2020-01-02T23:00:00Z"),
        (datetime.datetime, "2020-01-02T10:30", datetime.datetime(2020, 1, 2, 10, 30), "01/02/2020"),
        (dict[str, list[datetime.time]], {"a": ["10:00"] * 2}, {"a": [datetime.time(10)] * 2}, {"a": ["10"]}),
        (pydantic.StrictInt, 1, 1, "1"),
        (Exact, {"x": 1}, Exact(x=1), {"x": "1"}),
        (Cabin, "economy", Cabin.ECONOMY, "deck"),
        (Path, "a", Path("a"), {}),
    ],
)
async def test_all_that_a_type_declares_holds_for_arguments_and_answers(kind, good, parsed, bad):
    assert taking(kind).parse(json.dumps({"value": good})) == {"value": parsed}
    with pytest.raises(ValueError, match=r"\$\.value"):
        taking(kind).parse(json.dumps({"value": bad}))
    async with kernel_for(model := Model([json.dumps(bad), json.dumps(good)])) as kernel:
        assert (await kernel.process_turn("s", "Which?", output_type=kind)).output == parsed
    assert len(model.asked) == 2


def test_a_field_gives_bounds_descriptions_defaults_and_aliases():
    def book(
        seats: Annotated[int, Field(le=8, description="Chairs.")],
        start: Annotated[str, Field(alias="from")],
        where: Struct,
        page: int = Field(3, ge=1),
        notes: list[str] = Field(default_factory=list),  # noqa: B008
        folder: Path = Path("private"),
        model_config: str | None = None,
    ):
        """Book a table.

        Args:
            page: Of the menu.
        """

    schema = schema_of(book)
    assert schema["properties"]["seats"] == {"description": "Chairs.", "maximum": 8, "type": "integer"}
    assert schema["properties"]["page"] == {
        "default": 3,
        "minimum": 1,
        "type": "integer",
        "description": "Of the menu.",
    }
    assert schema["required"] == ["seats", "from", "where"] and "private" not in str(schema)
    assert schema["properties"]["where"]["required"] == ["x"]
    assert tool(book).parse('{"seats": 2, "from": "noon", "where": {"x": 1}}') == {
        "seats": 2,
        "start": "noon",
        "where": Struct(1),
        "page": 3,
        "notes": [],
        "folder": Path("private"),
        "model_config": None,
    }


@pytest.mark.parametrize("kind", [int, pydantic.PositiveInt])
async def test_a_mutable_default_is_not_shared_between_calls(kind):
    def add(item: kind = ..., basket: list[int] = []):  # noqa: B006
        basket.append(item)
        return basket

    assert [(await result_of(add, {"item": item})).text for item in (1, 2)] == ["[1]", "[2]"]
    assert schema_of(add)["required"] == ["item"]


def test_each_library_takes_the_arguments_that_only_it_knows():
    class Seat(BaseModel):
        cabin: Cabin

    class Ticket(msgspec.Struct):
        cabin: Cabin

    class Extras(typing.TypedDict):
        bags: int

    def book(seat: Seat, ticket: Ticket, extras: Extras, count: pydantic.PositiveInt = 1): ...

    cabin = {"cabin": "economy"}
    parsed = tool(book).parse(json.dumps({"seat": cabin, "ticket": cabin, "extras": {"bags": "2"}}))
    assert parsed == {"seat": Seat(**cabin), "ticket": Ticket(Cabin.ECONOMY), "extras": {"bags": 2}, "count": 1}


def test_two_models_with_one_name_keep_their_own_schemas():
    first, second = (pydantic.create_model("Part", **{name: (int, ...)}) for name in ("bolt", "nut"))
    left, right = (pydantic.create_model(name, part=(part, ...)) for name, part in (("L", first), ("R", second)))

    def join(a: left, b: right): ...

    assert "bolt" in tool(join).spec.schema and "nut" in tool(join).spec.schema


@pytest.mark.parametrize("kind", [Plain, Struct, Pydantic])
async def test_arguments_and_results_can_be_typed(kind):
    async def double(point: kind):
        return kind(x=point.x * 2)

    results = await results_of([call("double", "1", point={"x": 2}), call("double", "2", point={"x": "?"})], double)
    assert {result.call_id: result.is_error or result.text for result in results} == {"1": '{"x":4}', "2": True}


async def test_every_kind_of_parameter_is_filled():
    def mix(context: ToolContext, a: int, /, b: int = 2, *rest: int, c: int = 3, **others: int):
        return [context.session_id, a, b, rest, c, others]

    def search(**filters: Unpack[Filters]):
        return filters

    assert (await result_of(mix, {"a": 1})).text == '["s",1,2,[],3,{}]'
    for others in ({"z": 9}, {"others": {"z": 9}}):
        assert (await result_of(mix, {"a": 1, "rest": [4, 5], **others})).text == '["s",1,2,[4,5],3,{"z":9}]'
    assert (await result_of(search, {"size": 1})).text == '{"size":1}'
    assert (await result_of(search, {"size": 0})).is_error


async def test_methods_and_partials_are_tools_and_keep_their_secrets():
    class Shop:
        stock = 7

        @tool(safe_to_repeat=True)
        def count(self):
            return self.stock

    def fetch(path: str, key: str):
        return f"{path} {len(key)}"

    bound = functools.partial(fetch, key="hunter2")
    assert "key" not in tool(bound).spec.schema
    results = await results_of([call("count", "1"), call("fetch", "2", path="/")], Shop().count, bound)
    assert sorted(result.text for result in results) == ["/ 7", "7"]


async def test_the_model_cannot_reach_what_a_partial_has_fixed():
    def fetch(user: str, **headers: str):
        return user

    assert "cannot hold `user`" in (await result_of(functools.partial(fetch, user="me"), {"user": "root"})).text


async def test_class_methods_static_methods_and_callable_objects_are_tools():
    class Shop:
        @classmethod
        @tool(timeout=9)
        def kind(cls, a: int):
            return f"{cls.__name__} {a}"

        @tool
        @staticmethod
        def fixed(a: int):
            return f"Shop {a}"

        async def __call__(self, a: "int"):
            """Visit."""
            return f"Shop {a}"

    assert [(await result_of(each, {"a": 1})).text for each in (Shop.kind, Shop().fixed, Shop())] == ["Shop 1"] * 3
    assert (tool(Shop.kind).timeout, tool(Shop()).spec.description) == (9, "Visit.")


@pytest.mark.parametrize(
    "kind",
    [
        ToolContext | None,
        Optional[ToolContext[int]],  # noqa: UP045
        Annotated[ToolContext[int], "note"],
        "ToolContext[OnlyForTheChecker]",
        "ToolContext[hidden.Deps[int] | None] | None",
        "kernel.ToolContext[int]",
    ],
)
async def test_the_context_is_found_however_it_is_annotated(kind):
    def who(key: "Secret", context: kind = None) -> "OnlyForTheChecker":  # noqa: F821
        return context.deps

    bound = functools.partial(who, key=1)
    assert schema_of(bound)["properties"] == {}
    assert (await result_of(bound, deps=7)).text == "7"


def test_an_annotation_in_quotes_may_name_a_local_class():
    @dataclasses.dataclass
    class Local:
        x: int

    def take(value: "list[Local]"): ...

    assert tool(take).parse('{"value": [{"x": 1}]}') == {"value": [Local(1)]}


def test_a_tool_still_looks_like_its_function():
    class Shop:
        @tool(name="other", parallel=True, keep_latest=True, external=True)
        def count(self, shelf: int = 1) -> int:
            """Count."""
            return shelf

    count = Shop().count
    assert (count.__name__, count.__doc__, count(2)) == ("count", "Count.", 2)
    assert str(inspect.signature(count)) == "(shelf: int = 1) -> int"
    assert (count.spec.name, count.parallel, count.keep_latest, count.external) == ("other", True, True, True)


def test_wrapping_a_tool_does_not_drop_its_need_for_approval():
    @tool(needs_approval=True)
    def refund(account: str, dollars: int): ...

    wrapper = functools.wraps(refund)(lambda *args, **kwargs: refund(*args, **kwargs))
    assert all(tool(each, timeout=1).needs_approval for each in (refund, wrapper, functools.partial(refund, "a")))
    assert not tool(refund, needs_approval=False).needs_approval


def test_a_plain_tool_does_not_import_pydantic():
    program = "import sys; from foldline.kernel import tool; tool(lambda a=1: a, name='t').parse('{a: 2}'); "
    subprocess.run([sys.executable, "-c", program + "assert 'pydantic' not in sys.modules"], check=True)
