"""A command for a job is carried out, whenever it comes."""

import asyncio

from redea.session.commands import ControlJob, Prompt
from tests.support.cli import bash, say, until


async def test_a_job_is_stopped_just_as_the_run_ends(client_for, redea, monkeypatch):
    client = client_for([bash("sleep 300", background=True), say("Done.")])
    store = client.services.store
    append = store.append

    async def stop_at_the_end(lease, batch):
        if any(record.kind == "run_ended" for record in batch.records):
            before = (await client.status("s")).seq
            await client.enqueue("s", ControlJob(1, "stop", id="stop", actor="a"))
            while (await client.status("s")).seq == before:  # until the listener has taken it
                await asyncio.sleep(0.01)
        elif any(record.kind == "controlled" for record in batch.records):
            await asyncio.sleep(0.2)  # as a store on another machine might
        await append(lease, batch)

    monkeypatch.setattr(store, "append", stop_at_the_end)
    await client.send(await client.new("s"), Prompt("Go.", id="first", actor="a"))
    (ended,) = await asyncio.to_thread(until, lambda: redea.events("job_ended"))
    assert ended["ending"] == "was stopped by the user"
