"""From a function to its schema, and from JSON to its arguments."""

from __future__ import annotations

import enum
import functools
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest

import redea
from redea.errors import UsageError
from redea.extensions.adapter import as_tool, returned_value
from redea.extensions.values import from_json, json_schema
from redea.tools.contract import Refused
from tests.support.tool_calls import Session


@redea.tool
def early(point: Point) -> Point:
    return point


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Point:
    x: int
    title: str = ""
    file: Path | None = None


class Size(TypedDict):
    width: int


class Box(msgspec.Struct):
    size: Size


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=2)
    home: Path | None = None


class Team(pydantic.BaseModel):
    owners: list[Owner]
    teams: list[Team] = []


@dataclass
class Deed:
    owner: Owner


@dataclass
class Tree:
    branches: list[Tree] = field(default_factory=list)


@pytest.mark.parametrize(
    ("kind", "good", "value", "bad"),
    [
        (Colour, '"red"', Colour.RED, '"blue"'),
        (Literal["a", "b"], '"a"', "a", '"c"'),
        (Point, '{"x":1,"title":"t"}', Point(1, "t"), '{"x":1,"title":2}'),
        (Box, '{"size":{"width":2}}', Box({"width": 2}), '{"size":{}}'),
        (Point | Box | None, '{"size":{"width":2}}', Box({"width": 2}), "3"),
        (Tree, '{"branches":[{}]}', Tree([Tree()]), '{"branches":[{"branches":[1]}]}'),
        (list[Owner], '[{"name":"Ada"}]', [Owner(name="Ada")], '[{"name":"A"}]'),
        (Deed, '{"owner":{"name":"Ada"}}', Deed(Owner(name="Ada")), '{"owner":{}}'),
        (Team, '{"owners":[]}', Team(owners=[]), '{"owners":[],"teams":[{}]}'),
        (Annotated[int, msgspec.Meta(gt=0)], "1", 1, "0"),
        (Annotated[int, pydantic.Field(gt=0)], "1", 1, "0"),
        (tuple[int, Path], '[1,"a"]', (1, Path("a")), "[1,2]"),
    ],
)
def test_the_schema_and_the_conversion_agree(kind, good, value, bad):
    validator = jsonschema.Draft202012Validator(json_schema(kind))
    assert validator.is_valid(msgspec.json.decode(good)) and from_json(kind, good) == value
    assert not validator.is_valid(msgspec.json.decode(bad))
    with pytest.raises(ValueError):
        from_json(kind, bad)


@pytest.mark.parametrize(
    "notes",
    [
        "Args:\n    city (str): Where to\n        look: a name.\n    days: How far.\n\nMind it.",
        "Parameters\n----------\ncity : str\n    Where to\n    look: a name.\n"
        "days\n    How far.\n\nMind it.",
        ":param str city: Where to\n    look: a name.\n:param days: How far.\n"
        ":type days: int\nMind it.",
    ],
)
def test_the_docstring_describes_the_tool_and_its_parameters(notes):
    def weather(ctx: redea.Context, city: str, days: int = 3, *, unit: Annotated[str, "C or F"]):
        pass

    weather.__doc__ = f"Forecast.\n\n{notes}"
    spec = as_tool(weather).spec
    assert (spec.name, spec.description) == ("weather", "Forecast.\n\nMind it.")
    assert spec.schema == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where to look: a name."},
            "days": {"type": "integer", "description": "How far.", "default": 3},
            "unit": {"type": "string", "description": "C or F"},
        },
        "required": ["city", "unit"],
    }


async def test_any_callable_can_be_a_tool(tmp_path):
    @dataclass
    class Local:
        n: int

    class Shop:
        price = 7

        @redea.tool(effect="read")
        def cost(self, count: int = pydantic.Field(2, gt=0)):
            return self.price * count

    @redea.tool(name="local-type")
    def local(thing: Local, /, context: redea.Context):
        return thing.n

    def add(a: int, b: int):
        return a + b

    session = Session(tmp_path)
    for function, arguments, text in [
        (Shop().cost, {}, "14"),
        (local, {"thing": {"n": "5"}}, "5"),
        (functools.partial(add, b=1), {"a": 2}, "3"),
        (early, {"point": {"x": 1}}, '{"x":1,"title":"","file":null}'),
    ]:
        assert list(as_tool(function).spec.schema["properties"]) == (list(arguments) or ["count"])
        assert (await session.call(as_tool(function), **arguments)).text == text
    assert local(Local(4), None) == 4 and as_tool(Shop().cost).effect == "read"


async def test_bad_arguments_run_nothing_and_are_all_named(tmp_path):
    def move(to: Point, speed: int, file: Path):
        pytest.fail("it ran")

    with pytest.raises(Refused) as refusal:
        await Session(tmp_path).call(as_tool(move), to={"x": "far"}, sped=1, file="a\0")
    for part in ("no argument `sped`", "at `to.x`", "`speed` is missing", "Expected a path"):
        assert part in str(refusal.value)


async def test_paths_are_resolved_once_and_bind_the_approval(tmp_path):
    @redea.tool(approval=lambda report: report.suffix == ".pdf")
    def send(report: Path, points: list[Point], owner: Owner):
        return [report, points[0].file, owner.home]

    (tmp_path / "link").symlink_to("real.pdf")
    session = Session(tmp_path)
    given = {"points": [{"x": 1, "file": "a"}], "owner": {"name": "Ada", "home": "x/../b"}}
    action = await as_tool(send).plan(session, {"report": "link", **given})
    paths = [f"{tmp_path}/{name}" for name in ("real.pdf", "a", "b")]
    assert list(action.reads) == paths and action.needs_approval
    (tmp_path / "link").unlink()
    (tmp_path / "link").symlink_to("other")
    assert msgspec.json.decode((await action.run()).text) == paths
    assert not (await as_tool(send).plan(session, {"report": "link", **given})).needs_approval


def takes_text(text: str): ...
def takes_anything(**options): ...
def takes_a_process(process: subprocess.Popen): ...
def misspelt(point: Piont): ...  # noqa: F821
def yields():
    yield


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: redea.tool(effect="safe")(takes_text), "Choose from read, idempotent"),
        (lambda: redea.tool(effect="reconciled")(takes_text), "go together"),
        (lambda: redea.tool(reconcile=lambda txt: 1)(takes_text), "`txt`.*only these: ctx, text"),
        (lambda: redea.tool(key="text")(takes_text), "must be a function"),
        (lambda: redea.tool(deadline=0)(takes_text), "positive number"),
        (lambda: redea.tool(lambda: 1), "Pass `name=`"),
        (lambda: redea.tool("name"), "Give options by name"),
        (lambda: redea.tool(takes_anything), r"cannot take `\*\*options`"),
        (lambda: redea.tool(takes_a_process), "cannot supply `process`.*Popen has no JSON form"),
        (lambda: redea.tool(yields), "is a generator"),
        (lambda: as_tool(misspelt), "'Piont' is not defined"),
        (lambda: redea.before_call(takes_text), "only these: ctx, name, arguments"),
        (lambda: as_tool(redea.command(takes_text)), "is no tool"),
        (lambda: redea.director(Point), "subclass of redea.Director"),
        (lambda: redea.setting("a b", 1), "cannot name a setting"),
    ],
)
def test_a_mistake_is_a_clear_error(declare, message):
    with pytest.raises(UsageError, match=message):
        declare()


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *((str, text) for text in ("12", '"quoted"', "null", "")),
        *((str | None, value) for value in (None, "12", '"quoted"')),
        *((int | str, value) for value in (12, "twelve")),
        (None, None),
        (Colour, Colour.RED),
        (Path, Path("a")),
        (list[Point], [Point(1, file=Path("a"))]),
        (Owner, Owner(name="Ada")),
        (object, {"a": [1]}),
        (int, "not what it promised"),
    ],
)
async def test_a_result_comes_back_as_its_type(tmp_path, kind, value):
    def give():
        return value

    give.__annotations__["return"] = kind
    assert returned_value(give, (await Session(tmp_path).call(as_tool(give))).text) == value


def test_declaring_a_tool_imports_nothing_heavy():
    program = (
        "import sys, redea\n"
        "@redea.tool\n"
        "def add(a: int): ...\n"
        "print({'pydantic', 'asyncio', 'redea.engine'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
