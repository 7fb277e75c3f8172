"""A turn's text arrives whole and once, and its events are the public ones."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import redea as lib
from tests.support.cli import call, say

CUT = object()


@pytest.fixture
def replying(program):
    """Options for a model that answers each request with the next list of pieces.

    A piece is a text to send, an event to wait for, or `CUT`. The scripted model will not do, since
    its retries repeat the same words.
    """
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for piece in replies.pop(0):
                if piece is CUT:
                    return
                self.chunk(piece) if isinstance(piece, str) else piece.wait(60)
            self.chunk("", "stop")
            self.wfile.write(b"data: [DONE]\n\n")

        def chunk(self, text, finish=None):
            choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

        def log_message(self, *_):
            pass

    def options(*pieces):
        replies.extend(pieces)
        url = f"http://127.0.0.1:{server.server_port}/v1"
        return {"model": "custom/m", "base_url": url, "coding_tools": False}

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield options
        server.shutdown()


async def whole(stream):
    return "".join([piece async for piece in stream])


async def test_text_is_live_and_whole_for_a_reader_who_is_late_or_elsewhere(replying):
    go = threading.Event()
    options = replying(["One ", "two ", go, "three."])
    async with lib.Harness(**options) as harness, lib.Harness(**options) as other:
        stream, heard = await harness.stream("Go.", session="s", id="a"), ""
        async for piece in stream:
            if (heard := heard + piece) == "One two ":
                break  # as when a client disconnects
        elsewhere = asyncio.create_task(whole(await other.stream("Go.", session="s", id="a")))
        late = aiter(await harness.stream("Go.", session="s", id="a"))
        assert await anext(late) == "One two "
        go.set()
        assert await whole(late) == "three."
        assert await elsewhere == await whole(stream) == "One two three."


async def test_a_reader_who_falls_far_behind_misses_nothing(replying):
    go, words = threading.Event(), [f"{n} " for n in range(2500)]
    async with lib.Harness(**replying(["Start ", go, *words])) as harness:
        stream = await harness.stream("Go.")
        first = await anext(pieces := aiter(stream))
        go.set()
        result = await stream.wait()
        assert first + await whole(pieces) == result.text == "Start " + "".join(words)


@pytest.mark.parametrize(
    ("retries", "expected"),
    [
        ([["It ", "is here."]], ["It is ", "here."]),
        ([["It ", "was lost."]], ["It is ", {"discard": "It is "}, "It was lost."]),
        ([], ["It is ", {"discard": "It is "}]),
    ],
)
async def test_a_retry_repeats_no_words_and_says_what_it_takes_back(replying, retries, expected):
    heard, pieces = threading.Event(), []
    options = replying(["It is ", heard, CUT], *retries)
    async with lib.Harness(settings={"retry.attempts": len(retries)}, **options) as harness:
        async for piece in await harness.stream("Go."):
            pieces.append({"discard": piece.discard} if isinstance(piece, lib.Retry) else piece)
            heard.set()
    assert pieces == expected


async def test_instant_replies_and_typed_events(program, redea):
    def look(ctx: lib.Context, order: int) -> str:
        ctx.view("order", id=order)
        return "Sent."

    script = [
        call("look", order=7) | say("Let me look."),
        say("It was ") | {"fault": {"finish_reason": "length"}},
        say("sent."),
    ]
    async with lib.Harness(tools=[look], coding_tools=False, **program(script)) as harness:
        stream = await harness.stream("Where is it?", session="s")
        assert (await stream.wait()).text == "It was sent."
        assert await whole(stream) == "Let me look.\n\nIt was sent."
        own = [event async for event in stream.events()]
        items = [item async for item in (await harness.open("s")).events(deltas=True)]
    assert "".join(x.text for x in items if x.kind == "text") == "Let me look.It was sent."
    assert [type(event) for event in own if type(event) is not lib.Event] == [
        *(lib.UserMessage, lib.AssistantMessage, lib.ToolStarted, lib.ToolResult),
        *(lib.AssistantMessage, lib.AssistantMessage, lib.RunEnded),
    ]
    reply = next(event for event in own if isinstance(event, lib.AssistantMessage))
    result = next(event for event in own if isinstance(event, lib.ToolResult))
    assert reply.calls == (lib.ToolCall(result.call, "look", {"order": 7}),)
    assert result.view == {"type": "order", "id": 7} and reply.usage.output > 0
    events = [item for item in items if isinstance(item, lib.Event)]
    for event, logged in zip(events, redea.events(), strict=True):
        assert [name for name in logged if not hasattr(event, name)] == []
        assert not hasattr(event, "misspelt")


def test_no_exported_name_is_an_internal_struct():
    modules = {getattr(lib, name).__module__.split(".")[1] for name in lib.__all__}
    assert modules == {"api", "directors", "errors", "extensions"}
