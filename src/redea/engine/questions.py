"""The `ask` tool. A question is a request like an approval, so it survives whatever one does."""

from redea.engine.bench import Bench
from redea.tools.contract import Action, Context, Outcome, Tool
from redea.tools.session_tools import Question, ask_tool


def asking_tool(bench: Bench) -> Tool:
    async def plan(ctx: Context, asked: Question) -> Action:
        async def run() -> Outcome:
            progress = bench.log.state.open_call(ctx.call)
            assert progress and progress.decision
            return Outcome(f"The user answered: {progress.decision.reason or 'yes'}")

        return Action(run, preview=lambda: asked.question, harmless=True, choices=asked.choices)

    return ask_tool(plan)
