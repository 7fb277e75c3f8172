"""The real session service and engine in a world that one seed decides, with the promises checked
throughout.
"""

import asyncio
import contextlib
import itertools
import json
import math
import os
import random
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import msgspec

from redea.config.options import Options
from redea.config.paths import Paths
from redea.context import economy
from redea.engine.inspecting import replay
from redea.engine.log import Folded, branch_events, load
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.inference.contract import Delta
from redea.journal import records
from redea.journal.contract import events
from redea.service.interactive import InteractiveClient
from redea.service.local import NotRunning
from redea.service.manager import Start
from redea.session import commands
from redea.session.messages import Call, ToolSpec
from redea.settings.layers import Layer
from redea.tools.contract import Action, Outcome, Tool
from redea.views.rewinds import RewindRequest
from tests.simulation.parts import Box, Crashed, Loop, Provider, Store

EPOCHS = {"epoch", "compaction", "compaction_undone", "set_aside", "rewound", "forked"}
TROUBLED_LIVES = 12
# With these limits, short sessions are cut early too.
SMALL_LIMITS = {"_RECENT_STEPS": 1, "_IN_PLAY_STEPS": 2, "_MIN_STEPS": 2, "_MIN_SAVED_TOKENS": 10}
# Seeds take turns: no price; a cache that goes cold; a high rent; and a cache that is nearly free.
CACHES = [
    {},
    {
        "price": {"input": 1, "output": 1, "cache_read": 0.5},
        "cache_seconds": 1,
        "long_cache": {"ttl": "1h", "seconds": 30, "write_factor": 1.05},
    },
    {"price": {"input": 1, "output": 1}},
    {"price": {"input": 1, "output": 0, "cache_read": 0.001, "cache_write": 0.002}},
]


class Violation(AssertionError):
    pass


class Simulation:
    def __init__(self, seed, crash_at=None):
        """With `crash_at`, it crashes only there: before or after that write."""
        self.seed, self.crash_at = seed, crash_at
        self.random = random.Random(seed)
        self.serial = itertools.count(1).__next__
        self.window = self.random.choice([9_000, 20_000, 200_000])
        self.reuses_ids = self.random.random() < 0.2
        self.crashiness = 0 if crash_at else self.random.choice([0, 0.02, 0.08])
        self.replies_left = self.random.randrange(2, 14)
        self.session, self.faulty, self.dead = "s", True, False
        self.writes = 0
        self.violations, self.acknowledged, self.durable = [], [], []
        self.files, self.effects, self.keys, self.receipts = {}, Counter(), {}, set()
        self.prefixes, self.said, self.todos = {}, [], {}

    # ------------------------------------------------------------- what the parts call

    def violate(self, text):
        self.violations.append(text)

    def risk(self, place):
        self.writes += place == "write"
        planned = place == "write" and self.writes == self.crash_at
        if self.dead or planned or (self.faulty and self.random.random() < self.crashiness):
            self.dead = True
            raise Crashed("crash")

    def effect(self, operation, tool, apply=lambda: None):
        """Something happens in the outside world."""
        self.risk("effect")
        starts = [
            e
            for e in self.recorded("tool_started")
            if operation in f"{e.summary}".split('"') + e.summary.split()
        ]
        if not starts:
            self.violate(f"{operation} ran before its start was durable")
        if operation.startswith("guarded"):
            asked = {
                e.seq for e in self.recorded("approval_requested") if e.summary.endswith(operation)
            }
            if not any(
                e.approved and e.request in asked for e in self.recorded("approval_decided")
            ):
                self.violate(f"{operation} ran without approval")
        self.effects[operation] += 1
        if self.effects[operation] > 1:
            self.violate(f"{tool} did {operation} twice")
        apply()
        self.risk("effect")

    def recorded(self, kind):
        return [records.unpack(s, record) for s, record in self.durable if record.kind == kind]

    def check_prefix(self, items, prompt, is_for_notes):
        goal = json.dumps(next(item for item in items if item.get("role") == "user")["content"])
        agent = next(
            (word for word in goal.split('"') if word.startswith(("Goal", "Errand"))), None
        )
        if agent is None:
            self.violate(f"the first message is not the task: {goal[:80]}")
        epochs = sum(record.kind in EPOCHS for _, record in self.durable)
        before, previous = self.prefixes.get(agent, (None, b""))
        if before == epochs and not prompt.startswith(previous):
            self.violate("a request changed its prefix within an epoch")
        if not is_for_notes:
            self.prefixes[agent] = epochs, prompt

    def wants_more(self, body):
        self.replies_left -= bool(body.get("tools"))
        return bool(body.get("tools")) and self.replies_left > 0 and self.random.random() < 0.9

    def propose(self):
        n = self.serial()
        name, arguments = self.random.choice(
            [
                ("bash", {"command": f"do op{n}"}),
                ("bash", {"command": f"do op{n}"}),
                ("bash", {"command": f"do op{n}", "background": True}),
                ("bash", {"command": f"deploy guarded{n}"}),
                ("write", {"path": f"op{n}", "content": f"op{n}"}),
                ("read", {"path": f"op{n - 1}"}),
                ("charge", {"query": f"op{n}"}),
                ("publish", {"query": f"op{n}"}),
                ("todo", {"items": [f"item {n}"]}),
                ("task", {"prompt": f"Errand {n}", "agent": "explore", "background": n % 3 == 0}),
                ("nonsense", {}),
            ]
        )
        text = json.dumps(arguments)
        return name, text[:-2] if self.random.random() < 0.03 else text

    def _service(self, name, effect):
        """It drops duplicates by key if it is idempotent, and otherwise only offers a look-up."""

        async def plan(ctx, arguments):
            operation = arguments["query"]

            async def run():
                await asyncio.sleep(0.05)
                if self.keys.setdefault(operation, ctx.key) != ctx.key:
                    self.violate(f"{operation} was attempted with two keys")
                if effect != "idempotent" or ctx.key not in self.receipts:
                    self.effect(operation, name, lambda: self.receipts.add(ctx.key))
                await asyncio.sleep(0.05)
                if self.faulty and self.random.random() < 0.2:
                    raise ConnectionError("the reply was lost")
                return Outcome("receipt")

            return Action(run)

        async def look_up(ctx, intent):
            if self.faulty and self.random.random() < 0.3:
                raise ConnectionError("the look-up is down")
            return Outcome("receipt") if ctx.key in self.receipts else None

        return Tool(ToolSpec(name, name, {"type": "object"}), dict, plan, effect, look_up)

    # ------------------------------------------------------------------ the user's part

    def run(self):
        shared = "/dev/shm" if os.path.isdir("/dev/shm") else None
        with (
            tempfile.TemporaryDirectory(dir=shared) as root,
            asyncio.Runner(loop_factory=Loop) as runner,
            mock.patch.multiple(economy, _CHECK_EVERY=1, **SMALL_LIMITS),
        ):
            self.root = Path(root)
            runner.run(self._lives())
        if self.violations:
            raise Violation(f"seed {self.seed}: {self.violations[0]}")
        return self

    async def _lives(self):
        for life in itertools.count():
            self.faulty, self.dead = life < TROUBLED_LIVES, False
            if life > TROUBLED_LIVES + 40:
                self.violate("the session never finishes")
            with contextlib.suppress(Crashed):
                async with self._services() as services:
                    if await self._life(services) or self.violations:
                        await self._audit(services)
                        return

    @contextlib.asynccontextmanager
    async def _services(self):
        store = await Store.open(self.root / "store")
        store.sim = self
        try:
            yield Services(
                store,
                Paths(*[self.root / "store"] * 4),
                {},
                now=lambda: 1.8e9 + asyncio.get_running_loop().time(),
                random=self.random.randbytes,
                transport=lambda *_: Provider(self),
                sandbox=lambda options: Box(self, options.workspace),
                in_thread=lambda work, *arguments: asyncio.sleep(0, work(*arguments)),
            )
        finally:
            await store.close()

    def _options(self, fresh):
        values = {"run.attended": self.faulty and self.random.random() < 0.3}
        if fresh or self.random.random() < 0.1:
            api = self.random.choice(["anthropic", "openai", "openai-chat"])
            values |= {"model.name": f"{api}/sim", "model.base_url": "http://sim.invalid/v1"}
        if fresh:
            values |= {
                "policy.ask": ["deploy"],
                "recording.enabled": False,
                "run.grace": 0.1,
                "mode": "auto",
            }
            values |= {"context.window": self.window} if self.random.random() < 0.7 else {}
            if cache := CACHES[self.seed % len(CACHES)]:
                values["model.rules"] = [{"model": "sim", **cache}]
        tools = [self._service("charge", "idempotent"), self._service("publish", "reconciled")]
        return Options(str(self.root), [Layer("the simulation", values)], tools)

    async def _life(self, services):
        """One process, which is a script or an open terminal. True if the session is done."""
        linger, self.closed_by_user = self.random.choice([0, 0, math.inf]), None
        fresh = not await services.store.head(self.session)
        client = InteractiveClient(services, self._options(fresh), linger=linger)
        tasks = []
        try:
            if self.faulty and await client.head(self.session) > 8:
                await self._go_back(client)
            tasks.append(asyncio.create_task(self._watch(client, await client.head(self.session))))
            first = commands.Prompt("Goal", id="first", actor="user")
            await client.start(self.session, Start(first, only_if_new=True))
            tasks.append(asyncio.create_task(self._attend(client)))
            tasks.append(user := asyncio.create_task(self._meddle(client)))
            await client.wait(self.session)
            user.cancel()
            await asyncio.wait([user])
            ended = await self._finish(client, linger)
        except NotRunning:
            if client is not self.closed_by_user:
                raise
            return False  # messages were waiting then, which the next process must take
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await client.close()
        folded = await load(services.store, self.session)
        self.todos[folded.ledger.seq] = folded.state.todos, folded.state.grants
        await self._answer(client, client.enqueue)
        if ended.outcome == "failed" and not self.faulty:
            self.violate(f"a run failed with nothing wrong: {ended.text}")
        return ended.outcome == "done" and not await services.store.inbox(self.session)

    async def _watch(self, client, after):
        async for item in client.watch(session := self.session, after):
            if not isinstance(item, Delta):
                self.acknowledged.append((session, item))

    async def _finish(self, client, linger):
        """Perhaps send one more message, and check what `wait` says and what reopening keeps."""
        if self.faulty and self.random.random() < 0.2:
            await self._say(client, queue=False)
        await client.open(self.session)
        ended = await client.wait(self.session)
        inbox = await client.services.store.inbox(self.session)
        if ended.outcome == "done" and any(isinstance(x.command, commands.Prompt) for x in inbox):
            self.violate("`wait` gave an answer from before the latest message")
        if linger:
            await client.send(self.session, commands.Set({"mode": "ask"}, **self._envelope()))
            await client.wait(self.session)
            await client.leave(self.session)
            await client.open(self.session)
            ended = await client.wait(self.session)
            if (await client.status(self.session)).mode != "ask":
                self.violate("returning to the session undid a change of its mode")
        return ended

    async def _go_back(self, client):
        chance, head = self.random.random(), await client.head(self.session)
        target = self.random.choice([*self.todos, self.random.randrange(4, head + 1)])
        if chance < 0.15:
            await client.rewind(self.session, RewindRequest(target, "user"), preview=False)
            state = (await load(client.services.store, self.session)).state
            if self.todos.get(target, (state.todos, state.grants)) != (state.todos, state.grants):
                self.violate(f"the rewind to {target} did not restore its state")
        elif chance < 0.2:
            forked = await client.fork(self.session, target, f"fork{self.serial()}")
            self.session, self.todos = forked.id, {}

    def _envelope(self):
        return {"id": str(self.serial()), "actor": "user"}

    async def _say(self, client, queue):
        self.said.append((self.session, text := f"Also {self.serial()}"))
        await client.send(self.session, commands.Prompt(text, queue=queue, **self._envelope()))

    async def _answer(self, client, send):
        for request in (await client.status(self.session)).approvals:
            scope = self.random.choice(["once", "once", "session"])
            yes = commands.Approve(request.seq, scope, **self._envelope())
            no = commands.Deny(request.seq, **self._envelope())
            sent = yes if self.random.random() < 0.7 else no
            for _ in range(2):
                with contextlib.suppress(RedeaError):  # it may have been decided meanwhile
                    await send(self.session, sent)

    async def _meddle(self, client):
        while self.faulty:
            await asyncio.sleep(self.random.expovariate(1 / 1.5))
            chance = self.random.random()
            if chance < 0.1:
                await client.interrupt_all()
            elif chance < 0.25:
                await client.send(self.session, commands.Interrupt(**self._envelope()))
            elif chance < 0.35:
                self.closed_by_user = client
                await client.close(graceful=True)
            elif chance < 0.55 and len(self.said) < 4:
                await self._say(client, queue=chance < 0.45)
            elif chance < 0.65:
                compact = commands.Compact(undo=chance < 0.58, **self._envelope())
                await client.send(self.session, compact)

    async def _attend(self, client):
        while self.faulty:
            await asyncio.sleep(self.random.expovariate(1 / 1.5))
            if self.dead:
                await client.interrupt_all()
            else:
                await self._answer(client, client.send)

    # --------------------------------------------------------------------- the audit

    async def _audit(self, services):
        store = services.store
        logs = {s.id: [e async for e in events(store, s.id)] for s in await store.sessions()}
        for session, event in self.acknowledged:
            if logs[session][event.seq - 1 : event.seq] != [event]:
                self.violate(f"event {event.seq} was acknowledged and is lost")
        for session, text in self.said:
            heard = sum(e.kind == "user_message" and e.text == text for e in logs[session])
            if heard > 1 or (not heard and session == self.session and not self.violations):
                self.violate(f"the message {text!r} entered {heard} times")
        for session, log in logs.items():
            if {check.verdict async for check in replay(store, session)} - {"matches"}:
                self.violate(f"the requests of {session} cannot be rebuilt")
            whole = Folded()
            for event in log:
                await whole.apply_stored(store, session, event)
            if msgspec.msgpack.decode(msgspec.msgpack.encode(whole), type=Folded) != whole:
                self.violate("a snapshot would not restore the state")
        await self._audit_calls(store, await load(store, self.session))

    async def _audit_calls(self, store, folded):
        waiting = []
        async for event in branch_events(store, self.session, folded.ledger, folded.ledger.seq):
            if event.kind == "assistant_message":
                waiting += [block.id for block in event.blocks if isinstance(block, Call)]
            elif event.kind == "tool_result" and event.call not in waiting:
                self.violate(f"{event.call} has a second result")
            elif event.kind == "tool_result":
                waiting.remove(event.call)
        if waiting:
            self.violate(f"{waiting[0]} has no result")
        for result in self.recorded("tool_result"):
            started = [e for e in self.recorded("tool_started") if e.call == result.call]
            acts = result.name in ("write", "charge", "publish") and not self.reuses_ids
            operation = started[-1].summary.split()[-1].strip('"}') if started else ""
            if acts and result.status == "ok" and not self.effects[operation]:
                self.violate(f"{started[-1].summary} is reported as done, and never happened")
