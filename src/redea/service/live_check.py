"""Tries a model for real, in one short conversation that uses each feature that a session needs.

Nothing of the user's is sent. When a step fails, it is tried again with the rule that should work
round that, so a rule is only advised once it has been seen to help.
"""

import asyncio
import io
import platform
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import PIL.Image
from msgspec.structs import replace

from redea import __version__
from redea.context.truncation import truncation_warning
from redea.engine.models import Bill
from redea.errors import RedeaError
from redea.inference import catalog
from redea.inference.auth.keys import Keys
from redea.inference.connect import open_encoder, open_model, prints_a_call, with_tools
from redea.inference.contract import Delta, ProviderError, Reply, describe_refusal
from redea.inference.profile import Profile
from redea.inference.settings import SILENCE_TIMEOUT, SUMMARISER
from redea.inference.transport import HttpTransport
from redea.inference.unknown_models import with_alternatives
from redea.redaction.finding import secrets_in_environ
from redea.redaction.redactor import Redactor
from redea.service.checks import Finding
from redea.session.history import BYTES_PER_TOKEN, History
from redea.session.messages import (
    Assistant,
    Call,
    Image,
    Json,
    Message,
    Reasoning,
    Result,
    Results,
    ToolSpec,
    Usage,
    User,
)
from redea.settings.declare import Settings
from redea.text import count, dollars

_PROMPT_TOKENS = 5000  # more than the most that any provider needs before it caches
_REQUESTS, _REPLY_TOKENS = 7, 200  # as expected, for the estimate
_LONGEST_WAIT = 20.0  # seconds before a second attempt
_CODE_WORD = "heron"
_SIZE = 64  # of the picture, in pixels
_LOOK_UP = ToolSpec(
    "look_up",
    "Return the code word for a key.",
    {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]},
)
_HOPELESS = ("auth", "quota", "model", "safety")  # no rule helps, or none may be tried

_ACCOUNT = r"\b(org|proj|user|acct)[-_]\w{8,}|[\w.+-]+@[\w.-]+|\barn:\S+|\b(projects|accounts)/\S+"
_ADDRESS = (
    r"https?://[^\s)]+|\b(\d{1,3}\.){3}\d{1,3}(:\d+)?"
    r"|\b([\w-]+\.)+(com|net|org|io|ai|dev|cloud|internal|local|corp|lan)\b(:\d+)?"
)

Step = Callable[[], Awaitable[tuple[str, str]]]  # returns what it found and a caveat, or raises


class LiveCheck:
    """One trial of one model. Close it afterwards."""

    def __init__(self, name: str, settings: Settings, keys: Keys, cache: Path) -> None:
        self._name, self._settings, self._keys, self._cache = name, settings, keys, cache
        self._profile = self._given = catalog.resolve(name, settings, keys.environ)
        self._transport = HttpTransport(settings, keys.environ)
        self._model = open_model(
            self._profile, self._transport, keys, cache, settings[SILENCE_TIMEOUT]
        )
        # A longer one shows whether a server of the user's own cuts prompts without a word.
        tokens = _PROMPT_TOKENS * (2 if self._profile.window_remedy else 1)
        tokens = min(tokens, (self._profile.window or 2 * tokens) // 2)
        if self._profile.embedded:  # it caches any prompt, and takes minutes to read a long one
            tokens = 0
        self._system = _system_prompt(tokens * BYTES_PER_TOKEN)
        self._messages: list[Message] = []
        self._replies: list[Reply] = []
        self._deltas = 0  # of the latest reply
        self._dropped: list[str] = []  # the parameters that the present step found to be refused
        self._bill = Bill()

    def announcement(self) -> str:
        if self._profile.embedded:
            return f"Trying {self._name} on this machine, which can take minutes the first time."
        price = catalog.price_of(self._profile, self._settings)
        usage = Usage(_REQUESTS * len(self._system) // BYTES_PER_TOKEN, _REQUESTS * _REPLY_TOKENS)
        cost = f", for about {dollars(price.cost(usage))}" if price else ", at an unknown price"
        size = f"about {_REQUESTS} requests and {round(usage.input, -3):,} tokens"
        return f"Trying {self._name} with {size}{cost}. None of your files are sent."

    async def findings(self) -> AsyncIterator[Finding]:
        """Take each step. After one that fails for good, those that build on it are left out."""
        as_text: Json = {"tool_protocol": "xml"}
        steps: list[tuple[str, Step, list[Json], bool]] = [
            ("streaming", self._streaming, [{"omit": ["stream"]}, as_text], True),
            ("parallel calls", self._calls, [{"calls_in_text": True}, as_text], True),
            ("reasoning sent back", self._results, [{"replay_reasoning": "never"}], True),
            ("image", self._image, [{"vision": "no"}], False),
            ("cache", self._caching, [], False),
            ("cut", self._cut, [{"alternate_roles": True}, {"call_ids": "nine"}], False),
            ("summariser", self._summariser, [], False),
        ]
        for name, step, remedies, is_needed in steps:
            finding, can_go_on = await self._take(name, step, remedies, is_needed)
            yield finding
            if not can_go_on:
                self._profile = self._given  # no rule so far has made the model usable
                return

    def conclusion(self, findings: Sequence[Finding]) -> str:
        """What was spent, the rule that mends what failed, and a report with nothing private."""
        usage, cost = self._bill.usage, self._bill.cost
        spent = f"Used {usage.input:,} tokens of input and {usage.output:,} of output"
        lines = [f"{spent}{f', for {dollars(cost)}' if cost else ''}."]
        if changes := self._changes():
            rule = {"provider": self._given.provider, "model": self._given.model, **changes}
            lines += ["", "This works round it, in your settings file:", "", "[[model.rules]]"]
            lines += (
                f"{key} = {msgspec.json.encode(value).decode()}" for key, value in rule.items()
            )
        if any(finding.status != "ok" for finding in findings):
            lines += [
                "",
                "A report for a bug. Keys and addresses are removed, but read it first:",
                "",
            ]
            lines += ["```", self._report(findings), "```"]
        return "\n".join(lines)

    async def aclose(self) -> None:
        await self._model.close()
        await self._transport.close()

    # Steps

    async def _streaming(self) -> tuple[str, str]:
        reply = await self._say(User("Count from one to twenty, in words."))
        if not (reply.text.strip() or _calls_in(reply)):
            raise RedeaError("the reply had no text.")
        history = History(fixed=len(self._system))
        if cut := truncation_warning(history, reply.usage.input, self._profile.window_remedy or ""):
            raise RedeaError(cut)
        found = f"{reply.model} answered in {count(self._deltas, 'piece')}"
        return found, "" if reply.usage.input else "It reports no usage, so costs are not counted."

    async def _calls(self) -> tuple[str, str]:
        reply = await self._say(
            *self._answers(),
            User("Look up the keys `north` and `south`, both at once. Then tell me the words."),
        )
        calls = _calls_in(reply)
        if problem := next((call.problem for call in calls if call.problem), None):
            raise RedeaError(f"a call was malformed. {problem}")
        if not calls:
            printed = prints_a_call(reply, self._profile, [_LOOK_UP])
            fault = "printed its call as text" if printed else "made no call"
            raise RedeaError(f"the model {fault}. An agent needs a model that is trained on tools.")
        slower = "It works, but takes a request for each call." if len(calls) == 1 else ""
        return f"{count(len(calls), 'call')} in one reply", slower

    async def _results(self) -> tuple[str, str]:
        reply = await self._say(*self._answers())
        had_reasoning = any(
            block.native or isinstance(block, Reasoning)
            for earlier in self._replies[:-1]
            for block in earlier.blocks
        )
        is_sent = had_reasoning and self._profile.replay_reasoning != "never"
        found = "accepted" if is_sent else "there was none to send, and the results were accepted"
        is_read = _CODE_WORD in reply.text.lower() or _calls_in(reply)
        return found, "" if is_read else "The answer did not repeat what the tool had returned."

    async def _image(self) -> tuple[str, str]:
        if self._profile.vision == "no":
            return "not tried, as this model gets a note in place of an image", ""
        image = Image("picture", "image/png", _SIZE, _SIZE, len(_picture()))
        reply = await self._say(*self._answers(), User("Name this picture's colour.", (image,)))
        unseen = 'It did not name the colour. If it cannot see, give it `vision = "no"` in a rule.'
        return "accepted", "" if "green" in reply.text.lower() else unseen

    async def _caching(self) -> tuple[str, str]:
        await self._say(*self._answers(), User("Say OK."))
        usage = max((reply.usage for reply in self._replies), key=lambda usage: usage.cache_read)
        if usage.cache_read:
            return f"{usage.cache_read:,} of {usage.input:,} tokens were read from it", ""
        marks = "" if self._profile.cache_marks else " Claude needs `cache_marks = true` in a rule."
        return "no use of it was reported", f"Each step may pay for the whole conversation.{marks}"

    async def _cut(self) -> tuple[str, str]:
        """Change the start of the conversation and keep its end, as a compaction does."""
        (history := History()).rewrite([*self._messages[3:], *self._answers()])
        self._messages = [User("Summary: you were asked to look up two keys."), *history.messages]
        await self._say(User("Say OK."))
        return "a conversation whose start was replaced was accepted", ""

    async def _summariser(self) -> tuple[str, str]:
        cheaper = (
            self._profile.summariser and f"{self._profile.provider}/{self._profile.summariser}"
        )
        if (name := self._settings[SUMMARISER] or cheaper or self._name) == self._name:
            return "the model writes its own summaries", ""
        other = LiveCheck(name, self._settings, self._keys, self._cache)
        other._system, other._bill = "", self._bill
        try:
            await other._say(User("Say OK."))
        except RedeaError as error:
            remedy = f"To spare the failed request, set {SUMMARISER.key} to {self._name}."
            return f"{name} failed, so the model will write its own summaries", f"{error} {remedy}"
        finally:
            await other.aclose()
        return f"{name} answered", ""

    # Requests

    async def _take(
        self, name: str, step: Step, remedies: Sequence[Json], is_needed: bool
    ) -> tuple[Finding, bool]:
        """Take a step, and if it fails try each remedy. Also returns whether the trial goes on."""
        messages, profile, failure = self._messages, self._profile, ""
        for remedy in ({}, *remedies):
            omit = [*profile.omit, *remedy.get("omit", ())]
            fields = msgspec.to_builtins(profile) | remedy | {"omit": omit}
            self._profile, self._messages = msgspec.convert(fields, Profile), messages
            self._dropped = []
            try:
                found, caveat = await step()
            except RedeaError as error:
                failure = failure or str(error)
                if isinstance(error, ProviderError) and error.failure in _HOPELESS:
                    is_needed = True
                    break
                continue
            if failure:
                return Finding(name, "problem", f"{failure}\n    A rule got past this."), True
            text = "\n    ".join(filter(None, [found, *self._dropped, caveat]))
            return Finding(name, "warning" if caveat or self._dropped else "ok", text), True
        self._profile, self._messages = profile, messages
        return Finding(name, "problem", failure), not is_needed

    async def _say(self, *messages: Message) -> Reply:
        """Add to the conversation. As a session would, retry, and drop a refused parameter."""
        sent, may_retry = [*self._messages, *messages], True
        while True:
            try:
                reply = await self._request(sent)
                break
            except ProviderError as error:
                if refused := [x for x in error.parameters if x not in self._profile.omit]:
                    self._profile = replace(self._profile, omit=(*self._profile.omit, refused[0]))
                    self._dropped.append(f"`{refused[0]}` is refused, so sessions drop it. {error}")
                elif error.failure == "transient" and may_retry:
                    may_retry = False
                    await asyncio.sleep(min(error.retry_after or 0.5, _LONGEST_WAIT))
                else:
                    profile, transport = self._profile, self._transport
                    raise await with_alternatives(error, profile, transport, self._keys) from None
        if reply.stop == "refusal":
            raise ProviderError("safety", describe_refusal(reply.text, reply.explanation))
        blocks = (
            replace(block, id=block.id or f"call_{len(sent)}_{place}")
            if isinstance(block, Call)
            else block
            for place, block in enumerate(reply.blocks)
        )
        self._replies.append(reply)
        self._messages = [*sent, Assistant(tuple(blocks))]
        return reply

    async def _request(self, messages: Sequence[Message]) -> Reply:
        def count_delta(delta: Delta) -> None:
            self._deltas += delta.kind == "text"

        encoder = open_encoder(self._profile, self._system, [_LOOK_UP], "doctor")
        encoder.extend(messages, {"picture": _picture()})
        request, self._deltas = encoder.request(), 0
        try:
            model = with_tools(self._model, self._profile, [_LOOK_UP])
            return await model.complete(request, count_delta)
        finally:
            price, receipt = catalog.price_of(self._profile, self._settings), request.receipt
            estimate = price.cost(receipt.usage) if price else None
            self._bill.add(receipt.usage, estimate if receipt.cost is None else receipt.cost)

    def _answers(self) -> list[Results]:
        """The results of the calls that the latest reply has left open."""
        last = self._messages[-1]
        calls = _calls_in(last) if isinstance(last, Assistant) else []
        results = tuple(Result(call.id, call.name, "ok", _CODE_WORD) for call in calls)
        return [Results(results)] if results else []

    # The report

    def _changes(self) -> Json:
        before, now = map(msgspec.structs.asdict, (self._given, self._profile))
        return {field: value for field, value in now.items() if value != before[field]}

    def _report(self, findings: Sequence[Finding]) -> str:
        profile = self._given
        private = ("base_url", "headers", "issuer", "key_env", "price", "window_remedy")
        fields = {k: v for k, v in msgspec.to_builtins(profile).items() if k not in private}
        fields["body"] = sorted(profile.body)  # the values of a user's own may say who they are
        is_own = profile.key_required or profile.login == "chatgpt"
        place = "its own address" if is_own else "another address"
        lines = [
            f"redea {__version__}, Python {platform.python_version()}, {platform.system()}",
            f"{self._name} at {place}",
            msgspec.json.encode(fields).decode(),
            *(f"{finding.check}: {finding.status}: {finding.text}" for finding in findings),
            f"tried with: {msgspec.json.encode(self._changes() or 'no rule').decode()}",
        ]
        text = Redactor(secrets_in_environ(self._keys.environ)).text("\n".join(lines))
        host = re.escape(urlsplit(profile.base_url).hostname or "localhost")
        return re.sub(
            rf"{_ADDRESS}|{host}(:\d+)?", "[address]", re.sub(_ACCOUNT, "[account]", text)
        )


def _system_prompt(size: int) -> str:
    """A prompt that is long enough to be cached, and that no earlier trial has left in a cache."""
    start = f"This is test {secrets.token_hex(4)} of your connection. Answer briefly.\n"
    line = "This line only makes the prompt longer, and you can pay it no attention.\n"
    return start + line * (size // len(line))


def _calls_in(reply: Reply | Assistant) -> list[Call]:
    return [block for block in reply.blocks if isinstance(block, Call)]


def _picture() -> bytes:
    PIL.Image.new("RGB", (_SIZE, _SIZE), "green").save(file := io.BytesIO(), "PNG")
    return file.getvalue()
