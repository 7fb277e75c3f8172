"""A workflow stands in for the model: it proposes calls and reads their results.

So the one driver does the rest, and steps get recovery, approvals and subagents as any call does.
The running coroutine is only a cache, and is made again from the log whenever it is in doubt.
"""

import contextlib
from collections.abc import Coroutine
from typing import Any

import msgspec

from redea.engine.bench import Bench
from redea.engine.workflow_steps import Steps
from redea.errors import RedeaError, UsageError
from redea.extensions.flow import Flow, Step, StepFailed, Workflow
from redea.extensions.values import to_text
from redea.session.effects import End
from redea.session.events import Proposed
from redea.session.messages import Call
from redea.tools.catalog import describe


class Runner:
    def __init__(self, workflow: Workflow, bench: Bench) -> None:
        self._workflow, self._log = workflow, bench.log
        self._steps = Steps(bench)
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self._waiting: dict[int, Step[Any]] = {}  # what the coroutine awaits, by place
        self._next = 0

    async def catch_up(self) -> None:
        """Run up to the open steps, so that their functions are known to recovery."""
        self.close()
        await self._replay()

    async def advance(self) -> End | None:
        if stale := await self._steps.stale():
            self._propose(dropped=stale)
            self.close()
        ending = await self._replay()
        recorded = self._log.state.steps
        if isinstance(ending, Exception):
            # The next run tries the failed steps again, unless later ones were built on them.
            last = isinstance(ending, StepFailed) and max(recorded, default=0) < self._next
            failed = [p for p in self._waiting if (r := recorded[p].result) and r.status != "ok"]
            self._propose(dropped=tuple(failed) if last else ())
            cause = (
                ending if isinstance(ending, RedeaError) else f"{type(ending).__name__}: {ending}"
            )
            return End("failed", f"The workflow `{self._workflow.name}` failed. {cause}")
        if ending is not None:
            self._propose(answer=ending)
            return None
        calls = {}
        for place, step in self._waiting.items():
            if place not in recorded:
                identity = f"step{place}_{self._log.next_seq}"
                calls[place] = Call(identity, *self._steps.spell(step))
            elif (result := recorded[place].result) and result.status == "cancelled":
                calls[place] = recorded[place].call  # the same id, and so the same key
        if calls:
            self._propose(calls=calls)
            return None
        unknown = ", ".join(
            describe(recorded[p].call) for p in self._waiting if not self._is_known(p)
        )
        return End("waiting", f"Waiting to learn whether this took effect: {unknown}")

    def _propose(self, **fields: Any) -> None:
        self._log.record(Proposed(self._workflow.name, **fields))

    def _is_known(self, place: int) -> bool:
        step = self._log.state.steps.get(place)
        return bool(step and step.result and step.result.status not in ("unknown", "cancelled"))

    async def _replay(self) -> str | Exception | None:
        """Feed the coroutine each result that is known. Its answer or its failure, if it ends."""
        if self._coroutine is None:
            self._steps.forget()
            self._coroutine, self._waiting, self._next = self._workflow.start(Flow()), {}, 0
        while all(map(self._is_known, self._waiting)):
            values = [await self._steps.value(step, place) for place, step in self._waiting.items()]
            failure = next((value for value in values if isinstance(value, StepFailed)), None)
            try:
                if failure:
                    awaited = self._coroutine.throw(failure)
                else:
                    awaited = self._coroutine.send(values or None)
            except StopIteration as stop:
                self._coroutine = None
                self._check(self._next, None)
                return "" if stop.value is None else to_text(stop.value)
            except Exception as error:
                self._coroutine = None
                return error
            if not isinstance(awaited, tuple):
                self.close()
                raise UsageError("A workflow may await only its flow's methods. Make that a step.")
            self._waiting = dict(enumerate(awaited, self._next))
            self._next += len(awaited)
            for place, step in self._waiting.items():
                self._check(place, Call("", *self._steps.spell(step)))
        return None

    def _check(self, place: int, now: Call | None) -> None:
        if (recorded := self._log.state.steps.get(place)) is None:
            return
        then = recorded.call
        if now and now.name == then.name and _same(now.arguments, then.arguments):
            return
        self.close()
        raise UsageError(
            f"The workflow `{self._workflow.name}` no longer matches its log. Step {place + 1} was "
            f"`{then.name} {then.arguments[:200]}`, but now "
            f"{f'it is `{now.name} {now.arguments[:200]}`' if now else 'it ends before that'}. "
            "Restore its code and arguments, or start a new session."
        )

    def close(self) -> None:
        coroutine, self._coroutine = self._coroutine, None
        if coroutine:
            with contextlib.suppress(RuntimeError):  # its `finally` awaits a step, which must wait
                coroutine.close()


def _same(one: str, other: str) -> bool:
    return one == other or bool(msgspec.json.decode(one) == msgspec.json.decode(other))
