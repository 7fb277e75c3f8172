"""A provider's stream gives a reply that can be stored and sent back, or a `ProviderError`."""

import json

import msgspec

from redea.inference.codecs import anthropic, chat, responses
from redea.inference.contract import ProviderError, Reply, Request
from redea.session.messages import Assistant, User
from tests.fuzz.damage import chunks, damaged
from tests.inference.test_streams import PROFILES, STREAMS, mutated
from tests.support.inference import answers, body_of, sse

READERS = {"anthropic": anthropic.Reader, "chat": chat.Reader, "responses": responses.Reader}
PIECES = [
    *b'data: event: : [DONE] { } [ ] " , \\ \\ud83c \\udf0d null 1e999 9 NaN {"a": \xff \0'.split(),
    *(b"\n", b"\r", b"\n\n", b" ", b"\xef\xbb\xbf", b"<think>", b"</think>", b'"error":{},'),
]


def generate(chance):
    api = chance.choice(list(READERS))
    events = list(STREAMS[api])
    for _ in range(chance.randrange(4)):
        at = chance.randrange(len(events))
        other = chance.choice(STREAMS[chance.choice([api, api, *READERS])])
        changed = mutated(events[at], chance)
        events[at : at + 1] = chance.choice([[], [other, events[at]], [changed], [changed]])
    data = sse(*(event if event == "[DONE]" else json.dumps(event) for event in events))
    return api, chunks(chance, damaged(chance, data, PIECES) if chance.random() < 0.5 else data)


def check(given):
    (api, parts), deltas = given, []
    reader = READERS[api](Request(b"{}", "digest"), "any", deltas.append)
    try:
        for part in parts:
            reader.feed(part)
        reply = reader.finish()
    except ProviderError as error:
        str(error).encode()
    else:
        assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
        body_of(PROFILES[api], [User("Go"), Assistant(reply.blocks), answers(reply.blocks)])
    msgspec.json.encode(deltas)
