"""The base class of encoders, which builds requests incrementally.

Each message is encoded once and appended to the body, and a request is that body plus its options.
Where a provider would refuse the history, as for an empty message or two user turns in a row,
filler is added.
"""

import re
from abc import ABC, abstractmethod
from binascii import b2a_base64
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from hashlib import sha256
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.inference.contract import Constraints, ReplyBlock, Request
from redea.inference.parameters import CACHE_MARKS, without
from redea.inference.profile import Profile
from redea.inference.schemas import tool_schema
from redea.session.messages import (
    Assistant,
    Call,
    Image,
    Json,
    Message,
    Reasoning,
    Result,
    Results,
    Text,
    ToolSpec,
    User,
)

Role = Literal["system", "user", "assistant", "tool"]

EMPTY_MESSAGE = "(empty message)"
EMPTY_OUTPUT = "(no output)"
CONTINUE = "Continue."
ACKNOWLEDGED = "Understood."
BLOCKS_END = b"}]}"  # ends a message whose content is a list of blocks. A cache mark goes before it

encode = msgspec.json.encode


class WireMessage(Struct, frozen=True):
    """One member of the provider's list of messages."""

    role: Role
    value: Json
    seq: int | None = None


class Picture(Struct, frozen=True):
    """An image, ready to be sent."""

    media_type: str
    data: str  # base64

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class BaseEncoder(ABC):
    """Implements `Encoder`. A subclass says how its API spells each part of a request."""

    list_field: ClassVar[str] = "messages"
    id_length: ClassVar[int] = 64

    def __init__(
        self, profile: Profile, system: str, tools: Sequence[ToolSpec], cache_key: str
    ) -> None:
        self.profile = (
            replace(profile, cache_marks=False) if CACHE_MARKS in profile.omit else profile
        )
        # Every mark has the same lifetime, as a longer one may not follow a shorter one.
        long = profile.active_long_cache
        self.cache_mark = {"type": "ephemeral"} | ({"ttl": long.ttl} if long else {})
        self._marked_end = b',"cache_control":' + encode(self.cache_mark) + BLOCKS_END
        self._images: Mapping[str, bytes] = {}
        self._tools = {tool.name for tool in tools}
        ids = {"plain": rf"[\w-]{{1,{self.id_length}}}", "nine": r"[^\W_]{9}", "any": r".+"}
        self._valid_id = re.compile(ids[profile.call_ids], re.ASCII).fullmatch
        self._options = self._fixed_options(cache_key)
        self._options.pop("stream", None)
        if not profile.streams:
            self._options.pop("stream_options", None)
        head: Json = {"model": profile.model, "stream": profile.streams}
        for name in profile.route.not_in_body if profile.route else ():
            head.pop(name, None)
        if tools:
            quirks, added = profile.tool_schemas, sorted_keys(self._accepted(profile.tool_fields))
            listed = [self.tool(x, tool_schema(x.schema, quirks)) | added for x in tools]
            head["tools"] = self.grouped(listed)
        opening = self.system(system, head) if system.strip() else None
        # Without the final `]}`, so that messages can be appended. `request` closes the JSON.
        self._body = bytearray(encode(head | {self.list_field: []})[:-2])
        # Marks are added only in `request`, so their lifetime is hashed here.
        self._hash = sha256(self._body + (self._marked_end if long else b""))
        self._ends: list[int] = []  # the offset at which each encoded message ends
        self._seqs: list[int | None] = []
        self._role: Role = "system"  # of the latest message
        self._previous_end = -1  # the index of the message that ended the previous request
        if opening:
            self._add(WireMessage("system", opening))
        self._system_end = len(self._ends) - 1

    # What each API defines

    @abstractmethod
    def system(self, text: str, head: Json) -> Json | None:
        """Put the system prompt in `head`, or return it as the first message."""

    @abstractmethod
    def tool(self, tool: ToolSpec, schema: Json) -> Json: ...

    @abstractmethod
    def user(self, text: str, pictures: Sequence[Picture]) -> Json: ...

    @abstractmethod
    def assistant(self, blocks: Sequence[ReplyBlock]) -> Iterable[Json]: ...

    @abstractmethod
    def results(self, message: Results) -> Iterable[WireMessage]: ...

    @abstractmethod
    def force_tool(self, tool: str) -> Json:
        """Return the options that make the model call this tool."""

    @abstractmethod
    def answer_format(self, schema: Json) -> Json:
        """Return the options that make the reply fit a schema, or {} if the API cannot."""

    def grouped(self, tools: list[Json]) -> list[Json]:
        """Return the request's list of tools."""
        return tools

    def defaults(self) -> Json:
        """Return the options that every request has, unless the profile overrides them."""
        return {}

    def required(self) -> Json:
        """Return the options that the API insists on, with values for when there are no others."""
        return {}

    def replays(self, block: ReplyBlock) -> bool:
        """Return whether a block of an earlier reply is sent back to the provider."""
        if isinstance(block, Reasoning):
            return self.profile.replay_reasoning != "never" and bool(self.native(block))
        return is_visible(block)

    # The Encoder protocol

    def extend(self, messages: Sequence[Message], images: Mapping[str, bytes]) -> None:
        self._images = images
        for message in messages:
            for item in self._items(message):
                self._keep_roles_alternating(item.role)
                self._add(item)
        self._images = {}

    def request(self, constraints: Constraints | None = None) -> Request:
        options = (
            merged(self._options, self._constraint_options(constraints))
            if constraints
            else self._options
        )
        tail = b"]," + encode(options)[1:] if options else b"]}"
        body, ends, digest = self._body, self._ends, self._hash.copy()
        if self._role in ("system", "assistant"):
            # A request must end with the user's turn. `_items` adds the same one before the reply.
            digest.update(nudge := self._encoded(self.user(CONTINUE, ())))
            body, ends = body + nudge, [*ends, len(body) + len(nudge)]
        pieces: list[bytes | memoryview] = []  # views, so that the body is copied only once
        view, done = memoryview(body), 0
        if self.profile.cache_marks:
            # The last mark writes the cache. The one before it finds the previous entry however
            # many blocks came between, and the first serves other sessions and later epochs.
            for index in sorted({self._system_end, self._previous_end, len(ends) - 1} - {-1}):
                if body.endswith(BLOCKS_END, 0, end := ends[index]):
                    pieces += view[done : end - len(BLOCKS_END)], self._marked_end
                    done = end
                    digest.update(b"mark %d" % index)
        pieces += view[done:], tail
        digest.update(tail)
        return Request(b"".join(pieces), digest.hexdigest(), self._seq_at)

    def _seq_at(self, index: int) -> int | None:
        """Return the `seq` of a message, or None if it is not in the log, as for an example."""
        return (self._seqs[index] or None) if 0 <= index < len(self._seqs) else None

    # Helpers for subclasses

    def native(self, block: ReplyBlock) -> Json:
        """Return the provider's own data that this API's reader kept with a block."""
        kept: Json = (block.native or {}).get(self.profile.api, {})
        return kept

    def call_id(self, given: str) -> str:
        """Return an id that the provider accepts: the given one, or one derived from it."""
        if self._valid_id(given):
            return given
        digest = sha256(given.encode()).digest()
        if self.profile.call_ids == "nine":
            return re.sub(r"[+/]", "x", b2a_base64(digest).decode()[:9])
        return f"call_{digest.hex()[:24]}"

    def content(
        self, text: str, images: Sequence[Image], empty: str
    ) -> tuple[str, Sequence[Picture]]:
        """Return text that is never blank, and the pictures. One that is not sent gets a note."""
        lines, pictures = [text] if text.strip() else [], []
        for image in images:
            if reason := self._why_not_sent(image):
                lines.append(f"[A {image.width}x{image.height} image is left out: {reason}.]")
                continue
            data = b2a_base64(self._images[image.blob], newline=False).decode()
            pictures.append(Picture(image.media_type, data))
        return "\n".join(lines) or ("(see the image)" if pictures else empty), pictures

    def output(self, result: Result) -> tuple[str, Sequence[Picture]]:
        empty = EMPTY_OUTPUT if result.status == "ok" else f"({result.status}, with no output)"
        return self.content(result.text, result.images, empty)

    def _why_not_sent(self, image: Image) -> str | None:
        if self.profile.vision == "no":
            return "this model cannot see"
        if image.media_type not in self.profile.image_types:
            return f"this model does not take {image.media_type}"
        return None if self._images.get(image.blob) else "it is no longer stored"

    def _items(self, message: Message) -> Iterable[WireMessage]:
        """Return the provider's messages for one of ours. A reply may first add a user's turn."""
        match message:
            case User():
                content = self.content(message.text, message.images, EMPTY_MESSAGE)
                return [WireMessage("user", self.user(*content), message.seq)]
            case Results():
                return self.results(message)
            case Assistant():
                blocks = [block for block in message.blocks if self.replays(block)]
                # Reasoning that leads to nothing is refused, as is a message without content.
                while blocks and not is_visible(blocks[-1]):
                    blocks.pop()
                if not blocks:
                    return []
                if self._role in ("system", "assistant"):
                    self._add(WireMessage("user", self.user(CONTINUE, ())))
                self._previous_end = len(self._ends) - 1
                return [
                    WireMessage("assistant", value, message.seq) for value in self.assistant(blocks)
                ]

    def _keep_roles_alternating(self, role: Role) -> None:
        if self.profile.alternate_roles and role == "user" and self._role in ("user", "tool"):
            for value in self.assistant([Text(ACKNOWLEDGED)]):
                self._add(WireMessage("assistant", value))

    def _encoded(self, value: Json) -> bytes:
        return b"," + encode(value) if self._ends else encode(value)

    def _add(self, item: WireMessage) -> None:
        part = self._encoded(item.value)
        self._body += part
        self._ends.append(len(self._body))
        self._seqs.append(item.seq)
        self._hash.update(part)
        self._role = item.role

    def _fixed_options(self, cache_key: str) -> Json:
        """Return the fields that follow the messages in every request."""
        profile, options = self.profile, self.defaults()
        if profile.max_output:
            options[profile.max_output_field] = profile.max_output
        if profile.cache_key_field and cache_key:
            long = len(cache_key) > 64 or not cache_key.isascii()
            key = sha256(cache_key.encode()).hexdigest() if long else cache_key
            options[profile.cache_key_field] = key
        options = merged(options, profile.body)
        if profile.effort and profile.effort in profile.effort_body:
            options = merged(options, profile.effort_body[profile.effort])
        elif profile.effort and profile.effort_field:
            options = merged(options, _at_path(profile.effort_field, profile.effort))
        return sorted_keys(self.required() | self._accepted(options))

    def _accepted(self, options: Json) -> Json:
        """Return the options without those that the server refuses."""
        return reduce(without, self.profile.omit, options)

    def _constraint_options(self, constraints: Constraints) -> Json:
        fields: Json = {}
        if (
            constraints.tool
            and constraints.tool in self._tools
            and self.profile.force_tool == "yes"
        ):
            fields |= self.force_tool(constraints.tool)
        if constraints.grammar and self.profile.grammar == "yes":
            fields["grammar"] = constraints.grammar  # a server takes this or a schema, not both
        elif constraints.schema is not None and self.profile.json_schema == "yes":
            fields |= self.answer_format(constraints.schema)
        return self._accepted(fields)


def is_visible(block: ReplyBlock) -> bool:
    """Return whether a block is a call, or text that is not blank."""
    return isinstance(block, Call) or (isinstance(block, Text) and bool(block.text.strip()))


def call_name(call: Call) -> str:
    """Return the call's name in a form that providers accept, whatever the model wrote."""
    if call.name.isascii() and call.name.isidentifier():
        return call.name[:64]
    return re.sub(r"[^\w-]", "_", call.name, flags=re.ASCII)[:64] or "unnamed"


def call_arguments(call: Call) -> str:
    """Return the call's arguments, or "{}" if they are not a JSON object.

    Servers parse them, and would refuse the request. The call's result says what was wrong.
    """
    try:
        sound = isinstance(msgspec.json.decode(call.arguments), dict)
    except (msgspec.DecodeError, RecursionError):
        sound = False
    return call.arguments if sound else "{}"


def merged(base: Json, extra: Json) -> Json:
    """Merge two dicts recursively. Values in `extra` win."""
    result = dict(base)
    for key, value in extra.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return result


def sorted_keys(options: Json) -> Json:
    """Order the keys, so that a request's bytes do not depend on how a profile was stored."""
    ordered: Json = msgspec.to_builtins(options, order="sorted")
    return ordered


def _at_path(path: str, value: Any) -> Json:
    key, _, rest = path.partition(".")
    return {key: _at_path(rest, value) if rest else value}
