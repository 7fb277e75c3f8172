"""A waiting message is delivered once, or withdrawn and never delivered."""

import asyncio
import contextlib

from redea.errors import RedeaError
from redea.session import events as e
from redea.session.commands import Prompt, Withdraw
from tests.support.cli import bash, say


async def test_a_withdrawal_that_races_with_delivery_says_which_won(client_for):
    client = client_for([bash("sleep 0.03; echo {i}") | {"repeat": 10}, say("Done.")])
    await client.send(await client.new("s"), Prompt("Go.", id="first", actor="a"))
    kept = {"Go."}
    for n in range(40):
        await client.send(
            "s", Prompt(text := f"Message {n}.", (), n % 3 == 0, id=f"{n}", actor="a")
        )
        await asyncio.sleep(n % 5 / 100)
        kept.add(text)
        with contextlib.suppress(RedeaError):
            await client.withdraw("s", Withdraw(f"{n}", id=f"not {n}", actor="a"))
            kept.remove(text)
    await client.wait("s")
    said = [event.text for event in await client.events("s") if isinstance(event, e.UserMessage)]
    assert sorted(said) == sorted(kept) and not (await client.status("s")).messages


async def test_a_message_is_withdrawn_from_a_session_that_nobody_runs(redea, client_for):
    client = client_for([])
    await asyncio.to_thread(
        redea.run, [bash("true"), say("Done.")], "--max-steps", "1", status=None
    )
    await asyncio.to_thread(redea, "send", "s", "Later.")
    (waiting,) = (await client.status("s")).messages
    await client.withdraw("s", Withdraw(waiting.id, id="no", actor="a"))
    assert not await client.services.store.inbox("s")  # nor the `Resume` that came with it
    assert len(redea.events("run_started")) == 1
