"""Under the grammars, even random weights can only make calls that parse and fit their schemas."""

import json

import jsonschema
import pytest

from redea.inference.contract import Constraints
from redea.inference.text import grammar
from redea.session.messages import Call
from tests.local.models import TOKENS, make_model, talking
from tests.text.toolbox import SCHEMAS, TOOLS

# Few characters, so that values soon end, and those the most likely to upset a parser.
FAVOURED = [[TOKENS.index(character), 7] for character in '"]}1,']
NOT_ASCII = [[index, False] for index, token in enumerate(TOKENS) if not token.isascii()]
NOT_ASCII = [pair for pair in NOT_ASCII if TOKENS[pair[0]] not in "ĊĠ"]


@pytest.mark.parametrize(
    ("protocol", "names"), [("json", list(SCHEMAS)), ("xml", ["ping", "count"])]
)
async def test_forced_calls_are_sound(tmp_path, protocol, names):
    make_model(tmp_path / "m")
    sampling = {
        "temperature": 3,
        "top_k": 0,
        "min_p": 0,
        "seed": 1,
        "logit_bias": FAVOURED + NOT_ASCII,
    }
    quirks = {"tool_protocol": protocol, "examples": False, "max_output": 600, "body": sampling}
    async with talking(tmp_path / "m", tmp_path, tools=TOOLS, **quirks) as ask:
        for name in names:
            for prompt in "ab":
                [call] = (await ask(prompt, Constraints(tool=name))).blocks
                assert isinstance(call, Call) and (call.name, call.problem) == (name, None)
                jsonschema.validate(json.loads(call.arguments), SCHEMAS[name])


@pytest.mark.parametrize("protocol", ["xml", "json"])
async def test_llama_cpp_takes_each_whole_grammar(tmp_path, protocol):
    make_model(tmp_path / "m")
    body = {"seed": 1, "logit_bias": NOT_ASCII}
    async with talking(tmp_path / "m", tmp_path, body=body) as ask:
        for root in (grammar.call_or_answer(), grammar.prose_then_calls(protocol)):
            rules = grammar.grammar(protocol, SCHEMAS, root=root)
            assert (await ask(demand=Constraints(grammar=rules))).blocks
