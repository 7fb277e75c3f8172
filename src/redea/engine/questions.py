"""The `ask` tool. A question is a request like an approval, so it survives whatever one does."""

from typing import Annotated

from msgspec import Meta, Struct

from redea.engine.bench import Bench
from redea.session.messages import ToolSpec
from redea.tools.contract import Action, Context, Outcome, Tool

_SPEC = ToolSpec(
    "ask",
    "Ask the user a question that only they can answer, offering choices if there are any.",
    {
        "type": "object",
        "properties": {
            "question": {"type": "string"},
            "choices": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["question"],
    },
)


class Question(Struct):
    question: Annotated[str, Meta(pattern=r"\S", max_length=4000)]
    choices: Annotated[tuple[Annotated[str, Meta(max_length=400)], ...], Meta(max_length=9)] = ()


def ask_tool(bench: Bench) -> Tool:
    async def plan(ctx: Context, asked: Question) -> Action:
        async def run() -> Outcome:
            progress = bench.log.state.open_call(ctx.call)
            assert progress and progress.decision
            return Outcome(f"The user answered: {progress.decision.reason or 'yes'}")

        return Action(run, preview=lambda: asked.question, harmless=True, choices=asked.choices)

    return Tool(_SPEC, Question, plan, "idempotent", confined=True)
