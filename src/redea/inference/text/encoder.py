"""An encoder that offers the provider no tools, and writes calls and results as ordinary turns.

Every word here ends up in requests, so a change needs a new `wire.ENCODER_VERSION`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from redea.inference import wire
from redea.inference.contract import Constraints, Request
from redea.inference.profile import Profile
from redea.inference.text import grammar
from redea.inference.text.grammar import ANSWER
from redea.inference.text.guide import Guide
from redea.inference.text.schemas import Schemas, dumps, parameters, schemas_of, types
from redea.inference.text.syntax import render_call
from redea.nested import parse_loose_json
from redea.session.messages import (
    Assistant,
    Call,
    Json,
    Message,
    Reasoning,
    Result,
    Results,
    ResultStatus,
    Text,
    ToolSpec,
    User,
)

_SYNTAX = {
    "xml": "Write values as they are, with no escapes; write lists and objects as JSON.",
    "json": "",
}


class _Step(NamedTuple):
    tool: str
    arguments: Json
    result: str
    status: ResultStatus = "ok"


_Example = tuple[str, list[_Step], str]  # a task, its calls and its answer

# The smallest models favour whichever tool is shown most often, so each tool has one task.
_EXAMPLES: list[_Example] = [
    (
        "Where is the name retry_limit used?",
        [_Step("search", {"pattern": "retry_limit"}, "src/net.c:12:int retry_limit = 3;")],
        "It is used in src/net.c.",
    ),
    ("What does CPU stand for?", [], "Central processing unit."),
    (
        "Replace Monday with Friday in plan.md",
        [
            _Step("read", {"path": "plan.md"}, "1\t# Plan\n2\tWe ship on Monday."),
            _Step("edit", {"path": "plan.md", "old": "Monday", "new": "Friday"}, "Edited."),
        ],
        "I replaced Monday with Friday in plan.md.",
    ),
    (
        "Run du -sh docs",
        [_Step("bash", {"command": "du -sh docs"}, "48K\tdocs")],
        "The output is 48K.",
    ),
    (
        "What port is set in server.ini?",
        [_Step("read", {"path": "server.ini"}, "1\t[server]\n2\tport = 8042")],
        "The port is 8042.",
    ),
    (
        "Make a file called memo.md with the text Buy milk",
        [_Step("write", {"path": "memo.md", "content": "Buy milk\n"}, "Created.")],
        "I created memo.md.",
    ),
]

# These follow for a guided model. They show that reading a file, or an error, is not the end.
_SILENT = "The command succeeded. It printed nothing."
_UNZIP = "unzip -q fonts.zip -d lib/fonts"
_LONGER_EXAMPLES: list[_Example] = [
    (
        "Compress the .csv files in data",
        [_Step("bash", {"command": "gzip data/*.csv"}, _SILENT)],
        "I compressed them.",
    ),
    (
        "node cli.js fails. Repair it",
        [
            _Step("bash", {"command": "node cli.js"}, "cli.js:2: nam is not defined", "error"),
            _Step("read", {"path": "cli.js"}, "1\tlet name = 'Jo';\n2\tconsole.log(nam);"),
            _Step("edit", {"path": "cli.js", "old": "log(nam)", "new": "log(name)"}, "Edited."),
        ],
        "I corrected the name in cli.js.",
    ),
    (
        "Save the last line of todo.txt as next.txt",
        [_Step("bash", {"command": "tail -n 1 todo.txt > next.txt"}, _SILENT)],
        "I saved it.",
    ),
    (
        "Some style sheet says teal. It should be navy",
        [
            _Step("search", {"pattern": "teal"}, "web/top.css:4:color: teal;"),
            _Step("edit", {"path": "web/top.css", "old": "teal", "new": "navy"}, "Edited."),
        ],
        "I changed it in web/top.css.",
    ),
    (
        "Unpack fonts.zip into lib/fonts",
        [
            _Step("bash", {"command": _UNZIP}, "lib/fonts: No such file or directory", "error"),
            _Step("bash", {"command": f"mkdir -p lib/fonts && {_UNZIP}"}, _SILENT),
        ],
        "I unpacked it.",
    ),
]


class TextEncoder:
    """Implements `Encoder` by rewriting messages as text for the API's own encoder."""

    def __init__(
        self, profile: Profile, system: str, tools: Sequence[ToolSpec], cache_key: str
    ) -> None:
        self._profile = profile
        self._schemas = schemas_of(tools)
        protocol = profile.tool_protocol
        tool_prompt = instructions(protocol, tools, examples=profile.examples)
        self._inner = wire.encoder(profile, f"{system}\n\n{tool_prompt}".lstrip(), (), cache_key)
        root = grammar.call_or_answer() if profile.examples else grammar.prose_then_calls(protocol)
        constrained = profile.grammar == "yes"
        self._grammar = grammar.grammar(protocol, self._schemas, root=root) if constrained else None
        self._guide = Guide() if profile.guided and profile.examples and constrained else None
        if profile.examples:
            examples = _EXAMPLES + _LONGER_EXAMPLES if self._guide else _EXAMPLES
            turns = _example_turns(examples, self._schemas)
            self._inner.extend([self._as_text(turn) for turn in turns], {})

    def extend(self, messages: Sequence[Message], images: Mapping[str, bytes]) -> None:
        self._inner.extend([self._as_text(message) for message in messages], images)
        if self._guide:
            for message in messages:
                self._guide.follow(message)

    def request(self, constraints: Constraints | None = None) -> Request:
        """Return the request, constrained by a grammar unless the caller asks for a schema."""
        constraints = constraints or Constraints()
        if constraints.tool and constraints.tool in self._schemas and self._grammar:
            only = {constraints.tool: self._schemas[constraints.tool]}
            constraints = Constraints(
                grammar=grammar.grammar(self._profile.tool_protocol, only, root="call")
            )
        elif constraints.schema is None and constraints.grammar is None:
            constraints = Constraints(grammar=self._next_grammar())
        return self._inner.request(constraints)

    def _next_grammar(self) -> str | None:
        if not (guide := self._guide):
            return self._grammar
        root = "call" if guide.must_call else grammar.call_or_answer()
        return grammar.grammar(self._profile.tool_protocol, guide.allowed(self._schemas), root=root)

    def _as_text(self, message: Message) -> Message:
        match message:
            case User():
                return message
            case Results(results):
                images = tuple(image for result in results for image in result.images)
                return User("\n".join(map(render_result, results)), images, message.seq)
            case Assistant(blocks):
                thoughts = [block for block in blocks if isinstance(block, Reasoning)]
                said = [block for block in blocks if not isinstance(block, Reasoning)]
                if self._profile.examples or any(isinstance(block, Call) for block in said):
                    return Assistant((*thoughts, Text(self._reply_text(said))), message.seq)
                return message

    def _reply_text(self, blocks: Sequence[Text | Call]) -> str:
        """Write a reply with its calls in the syntax that was asked for, not as they came.

        A model would copy its own earlier slips.
        """
        parts = (b.text.strip() if isinstance(b, Text) else self._call_text(b) for b in blocks)
        text = "\n".join(filter(None, parts))
        is_answer = text and all(isinstance(block, Text) for block in blocks)
        return f"{ANSWER} {text}" if is_answer else text

    def _call_text(self, call: Call) -> str:
        try:
            arguments = parse_loose_json(call.arguments)
        except ValueError:
            arguments = None
        if call.problem or not isinstance(arguments, dict):
            return call.arguments  # as the model wrote it, since the feedback speaks of that
        return render_call(self._profile.tool_protocol, call.name, arguments)


def render_result(result: Result) -> str:
    status = "" if result.status == "ok" else f' status="{result.status}"'
    # Output must not be able to close its own element and go on as the user.
    text = result.text.replace("</result", "<\\/result")
    return f"<result name={json.dumps(result.name)}{status}>\n{text}\n</result>"


def instructions(protocol: str, tools: Sequence[ToolSpec], *, examples: bool) -> str:
    """Return the part of the system prompt that lists the tools and says how to call them."""
    listed = "\n".join(map(_described, tools))
    shape = render_call(protocol, "TOOL", {"PARAMETER": "value"})
    ending = (
        f'Make one call at a time. When the task is done, reply "{ANSWER} ...". '
        "The first tasks below are only examples."
        if examples
        else "End your reply after its calls: their results come in the next message. "
        "To mention a call without making it, put it between single backticks."
    )
    usage = " ".join(filter(None, [_SYNTAX[protocol], ending]))
    return f"Tools (? marks an optional parameter):\n{listed}\n\nTo call a tool:\n{shape}\n{usage}"


def _described(tool: ToolSpec) -> str:
    needed = tool.schema.get("required") or ()
    known = parameters(tool.schema)
    signature = ", ".join(
        name + ("" if name in needed else "?") + _typed(each) for name, each in known.items()
    )
    lines = [f"- {tool.name}({signature}): {tool.description}"]
    lines += [f"  {n}: {each['description']}" for n, each in known.items() if "description" in each]
    if definitions := tool.schema.get("$defs"):
        lines.append(f"  $defs: {dumps(definitions)}")
    return "\n".join(lines)


def _typed(schema: Json) -> str:
    kinds = types(schema)
    if values := schema.get("enum"):
        return ": " + "|".join(map(dumps, values))
    if "array" in kinds or "object" in kinds:
        return ": " + dumps({key: each for key, each in schema.items() if key != "description"})
    return "" if kinds in ([], ["string"]) else ": " + "|".join(kinds)


def _example_turns(examples: Sequence[_Example], schemas: Schemas) -> Iterator[Message]:
    """Yield the example conversations that the tools on offer could really carry out.

    A small model copies the shape of a conversation better than it follows a rule.
    """
    for task, steps, answer in examples:
        if not all(_possible(step, schemas) for step in steps):
            continue
        yield User(task)
        for name, arguments, result, status in steps:
            yield Assistant((Call(id="", name=name, arguments=dumps(arguments)),))
            yield Results((Result("", name, status, result),))
        yield Assistant((Text(answer),))


def _possible(step: _Step, schemas: Schemas) -> bool:
    name, arguments, *_ = step
    return name in schemas and arguments.keys() <= parameters(schemas[name]).keys()
