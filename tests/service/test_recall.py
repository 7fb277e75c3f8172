"""`recall` in a session that stays open across a rewind."""

from redea.service.client import envelope
from redea.session.commands import Prompt
from redea.views.rewinds import RewindRequest
from tests.support.cli import call, say


async def test_recall_finds_nothing_that_a_rewind_took_back(client_for, redea):
    steps = [call("recall", query="swordfish"), say("Done.")]
    client = client_for({"The word is swordfish.": steps, "Look again.": steps})
    await client.new("s")
    await client.send("s", Prompt("The word is swordfish.", **envelope()))
    await client.wait("s")
    (prompt,) = redea.events("user_message")
    await client.rewind("s", RewindRequest(prompt["seq"] - 1, "ana"), preview=False)
    await client.send("s", Prompt("Look again.", **envelope()))
    await client.wait("s")
    before, after = (event["text"] for event in redea.events("tool_result"))
    assert "swordfish" in before and after == "Nothing matches."
