import dataclasses
from typing import Annotated, Any, Literal

import pytest
from pydantic import Field

from foldline.kernel import tool


@dataclasses.dataclass
class Size:
    width: int
    unit: Literal["cm", "in"] = "cm"


def label_with(count):
    def label(
        text: str = "",
        copies: count = 1,
        tags: list[str] = (),
        size: Size | None = None,
        sizes: list[Size] = (),
        dry_run: bool = False,
        limit: int | None = 9,
        extra: Any = None,
    ): ...

    return tool(label)


@pytest.fixture(scope="module", params=[int, Annotated[int, Field(ge=0)]], ids=["msgspec", "pydantic"])
def parse(request):
    return label_with(request.param).parse


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        *((nothing, {}) for nothing in ("", " ", "null", "[]", '""', '"{}"', '{"": ""}', "{}{}")),
        *(
            (two, {"copies": 2})
            for two in (
                '{"copies": "2"}',
                '{"copies": 2.0}',
                '{"copies": [2]}',
                '{"Copies": 2}',
                '{"copies": 2,}',
                "{'copies': 2}",
                "{copies: 2 /* both */} // done",
                '\ufeff{"copies": 2}',
                '```json\n{"copies": 2}\n```',
                '"{\\"copies\\": 2}"',
                '[{"copies": 2}]',
                '{}{"copies": 2}',
                '{"copies": 2} {"copies": 2}',
                '{"copies": 2}}<|call|>',
                '{"arguments": {"copies": 2}}',
                '{"parameters": "{\\"copies\\": 2}"}',
                '{"copies": 2, "text": null, "tags": null, "unheard_of": null}',
            )
        ),
        ('{"copies": ""}', {}),
        ('{"text": 12345}', {"text": "12345"}),
        ('{"text": "two\nlines"}', {"text": "two\nlines"}),
        (r'{"text": "\d+ \"it\'s\""}', {"text": '\\d+ "it\'s"'}),
        (r'{"text": "half \ud83d"}', {"text": "half \ufffd"}),
        ("{'text': 'a \"b\", } // True', 'dry_run': True}", {"text": 'a "b", } // True', "dry_run": True}),
        ('{"dryRun": "True", "limit": "None"}', {"dry_run": True, "limit": None}),
        ('{"tags": "[\\"a\\", \\"b\\"]"}', {"tags": ["a", "b"]}),
        ('{"tags": "[\'a\', 1]"}', {"tags": ["a", "1"]}),
        ('{"tags": "glass"}', {"tags": ["glass"]}),
        ('{"size": "{\\"width\\": 9, \\"unit\\": \\"IN\\"}"}', {"size": Size(9, "in")}),
        ('{"sizes": ["{\\"width\\": 9}"]}', {"sizes": [Size(9)]}),
        ('{"sizes": {"width": 9}}', {"sizes": [Size(9)]}),
        # Text stays text, even while something beside it is repaired.
        ('{"text": "null", "extra": "[1]", "tags": "a"}', {"text": "null", "extra": "[1]", "tags": ["a"]}),
    ],
)
def test_arguments_with_one_meaning_are_accepted(parse, sent, meant):
    assert parse(sent) == parse("{}") | meant


@pytest.mark.parametrize(
    "sent",
    [
        '{"copies": 2',
        '{"text": "cut o',
        '{"text": "cut o\\"',
        '{"tags": ["a", ',
        '{"tags": "[\\"a\\", "}',
        '{"copies": 1}{"copies": 2}',
        '{"copies": 1}, "text": "lost"}',
        '{"copies": 2.5}',
        '{"copies": "1,000"}',
        '{"copies": [1, 2]}',
        '{"copies": NaN}',
        '{"text": 1.10}',
        '{"text": {"a": 1}}',
        r'{"text": "C:\data\new"}',
        '{"tags": "a, b"}',
        '{"tags": "ls -l"}',
        '{"copies": 1, "Copies": 2}',
        '{"dry_run": "maybe"}',
        '{"colour": "red"}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_what_is_cut_off_or_has_two_meanings_is_refused(parse, sent):
    with pytest.raises(ValueError, match=r"\w"):
        parse(sent)


def test_the_fields_of_the_only_parameter_may_stand_at_the_top():
    def cut(size: Size): ...

    assert tool(cut).parse('{"width": 9}') == {"size": Size(9)}
