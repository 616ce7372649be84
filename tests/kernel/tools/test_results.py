import collections
import dataclasses
import enum
import itertools
import sqlite3
import types
from contextlib import closing
from pathlib import Path
from typing import Any

import pydantic
import pytest

from foldline.kernel import tool
from foldline.runtime import Media
from support.tool_calls import result_of

pytestmark = pytest.mark.anyio

IMAGE = Media("image/png", b"\x89PNG\r\n")


class Colour(str, enum.Enum):  # noqa: UP042
    RED = "red"


class Markup(str):
    pass


class Page(pydantic.BaseModel):
    shot: Any


@dataclasses.dataclass
class Shot:
    shot: Media


def row():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT 1 AS a").fetchone()


def circle():
    value = []
    value.append(value)
    return value


async def returned(value):
    return await result_of(tool(lambda: value, name="give"))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "Done."),
        (Colour.RED, "red"),
        (Markup("<b>"), "<b>"),
        (b"caf\xc3\xa9", "café"),
        ({"a": None, "b": [Path("x"), Markup("y")]}, '{"a":null,"b":["x","y"]}'),
        ([float("nan"), float("-inf")], '["NaN","-Infinity"]'),
        ({(1, 2): "\ud83d", None: 1}, '{"[1,2]":"\ufffd","null":1}'),
        ({"a": range(2), "b": collections.deque("c"), "d": {1: 2}.values()}, '{"a":[0,1],"b":["c"],"d":[2]}'),
        (types.SimpleNamespace(a=types.MappingProxyType({"b": 1})), '{"a":{"b":1}}'),
        ([pydantic.HttpUrl("https://a.invalid"), pydantic.SecretStr("pw")], '["https://a.invalid/","**********"]'),
        ([row()], '[{"a":1}]'),
    ],
)
async def test_a_value_is_shown_as_what_it_is(value, text):
    result = await returned(value)
    assert (result.text, result.is_error) == (text, False)


@pytest.mark.parametrize("value", [object(), {"a": [print]}, ValueError("no"), circle(), Media("image/png")])
async def test_a_value_with_no_json_form_is_an_error_that_says_the_tool_ran(value):
    result = await returned(value)
    assert result.is_error and "give ran, but" in result.text and "0x" not in result.text


async def test_generators_are_run():
    def shelves():
        yield "north"

    async def bins():
        yield "north"

    async def crates():
        return map(str.lower, ["NORTH"])

    def later():
        return crates()

    assert {(await result_of(each)).text for each in (shelves, bins, crates, later)} == {'["north"]'}
    assert (await returned({"a": shelves()})).text == '{"a":["north"]}'


async def test_a_generator_that_fails_or_never_ends_is_an_error():
    def shelves():
        yield "north"
        raise OSError("jammed")

    for result in await result_of(shelves), await returned(itertools.repeat("x" * 1000)):
        assert result.is_error and ("jammed" in result.text or "yields over" in result.text)


async def test_a_result_can_hold_an_image():
    result = await returned(["The page:", Media("image/png", b"png")])
    assert (result.text, result.parts[1].data) == ("The page:", b"png")


@pytest.mark.parametrize("value", [{"shot": IMAGE}, Shot(IMAGE), Page(shot=IMAGE), [[{"shot": iter([IMAGE])}]]])
async def test_media_is_found_wherever_it_stands(value):
    text, image = (await returned(value)).parts
    assert '"shot":' in text.text and "[attachment 1: image/png]" in text.text and image.data == IMAGE.data


async def test_the_bytes_of_an_image_are_an_image():
    [image] = (await returned(IMAGE.data)).parts
    assert (image.media_type, image.data) == ("image/png", IMAGE.data)
