"""Classifies a provider's error response. Only this and `parameters` read the wording of one."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

from redea.inference.contract import Failure, ProviderError, Request
from redea.inference.parameters import CACHE_MARKS, OUTPUT_LIMITS, named_in, sent_in

Header = Callable[[str], str | None]

MAX_MESSAGE = 2000
# Fields that add to the message: what a router's own provider said, and why the work was stopped.
_MORE_WORDS = (("metadata", "raw"), ("misalignment", "detailed_explanation"))

# Patterns are matched against lower case, and compiled only when something has failed.
SAFETY = (
    r"misalignment(_policy|:)|(bio|cyber)_policy|content_?policy_?violation|responsibleaipolicy"
    r"|code\W{1,5}(content_filter|invalid_prompt|1301)\b|type:content_filter|safety_check_type"
    r"|requires moderation|data_inspection_failed|prohibited_content|content exists risk"
    r"|(violat|block|flag|filter|trigger|reject|refus|result of)[\w '`,]{0,60}"
    r"(content|usage|safety) (management |filtering )?(polic|filter|guideline|system|check)"
)
QUOTA = (
    r"insufficient_quota|credit_balance_exhausted|spend_limit|usage[ _]limit|\bcode:1308\b"
    r"|credit balance is too low|insufficient (balance|credits)|billing_(error|hard_limit)"
    r"|quota[^\n]{0,80}perday|too many tokens per day"
)
RATE_LIMIT = r"rate[ _-]?limit|too many requests|ramp_limit|throttl|resource_exhausted"
AUTH = r"authentication_error|permission_error|invalid_api_key|api key not valid|incorrect api key"
AUTH += r"|sharing_(invalid_user|user_not_eligible|route_not)|chatpass_v2"
OVERFLOW = (
    r"(prompt|input) (is )?too long|request_too_large|too many (input )?tokens"
    r"|(exceed(s|ed)?|longer than|greater than) [\w' ]{0,30}context[ _](window|length|size|limit)"
    r"|(context[ _]?(window|length)|token limit)[ _]?exceed|exceed_context_size|\bcode:1261\b"
    r"|(input|prompt)( tokens?| length)?( count)?.{0,40}exceeds? (the )?(max|limit|configured)"
    r"|maximum (context|prompt) length is|configured context size is|range of input length"
    r"|reduce the length of the messages|too large for model with|exceeded model token limit"
    r"|longer than the maximum model length|decoded body exceeds"
)
# These capture the size of the window, and RESERVED the part of it that is kept for the reply.
WINDOWS = (
    r"tokens > ([\d,]+) maximum",
    r"exceed context limit: [\d,]+ \+ [\d,]+ > ([\d,]+)",
    r"(?:context|prompt|model|input) (?:length|size) (?:is |of |\()(?:only )?"
    r"([\d,]+)(?![\d,]*\)? ex)",
    r"(?:exceeds the limit of|\(tpm\): limit|length should be \[1,) ([\d,]+)",
    r"maximum number of tokens allowed \(?([\d,]+)",
    r"too large for model with ([\d,]+)",
    r"(?:model token limit:|configured limit of|while limit is) ([\d,]+)",
    r"n_ctx\W{1,3}(\d+)",
)
RESERVED = (
    r"exceed context limit: [\d,]+ \+ ([\d,]+)",
    r"([\d,]+) in the (?:completion|output)",
    r"requested ([\d,]+) output tokens",
)
REASONING = (
    r"`(redacted_)?thinking` block|thinking blocks?|bound to a different conversation"
    r"|encrypted[ _]content|thought[ _]signature|required (following|'reasoning') item"
    r"|reasoning_(content|details)|(messages|input)\W\d+\W\S{0,30}(thinking|reasoning)"
    r"|item with id 'rs_|property 'reasoning' is"
)
IMAGE = r"(?<![a-z])images?(?![a-z])|multimodal|\bvision\b"
BAD_CALL = r"tool_use_failed|(failed to parse|error parsing) tool call"
BAD_OUTPUT = r"output_parse_failed|model did not call a tool"
# One request that is over a limit on tokens a minute, which no wait can help.
OVER_RATE = r"request too large.{0,200}tokens per min"
MODEL = (
    r"model_not_found|^model: |(unknown|invalid|unsupported)[ _]model|\bparam:model\b"
    r"|model.{0,80}(not found|not exist|decommissioned|no longer (available|supported))"
    r"|not a valid model|have access to (the )?model|\bcode:1211\b"
    r"|model identifier is invalid|on-demand throughput isn|publisher model"
)
REFUSES = (
    r"\bun(supported|known|recogni[sz]ed|expected)|invalid(?!_request)|extra |deprecated|only"
    r"|(\bnot|n't|cannot) (\w+ )?(support|permit|allow|accept|valid|avail|recogni|impl|find|be )"
    r"|must be|should be|requires|too large|maximum allowed|no endpoints"
)
PARAMETER = (
    r"not_found_error|data retention|location is not supported"
    r"|token limit reached"
    r"|(unknown|unsupported|unrecognized)[ _](parameter|request argument|value)"
    r"|extra inputs|cannot find field|property \S+ is unsupported|anthropic-(version|beta)"
    r"|\btools\W{1,3}\d|tool[ _]choice|not support (tools|thinking)|--jinja|schema|grammar"
    r"|max_(\w+_)?tokens|budget_tokens|effort|thinking\.\w|adaptive thinking|reasoning\.\w"
    r"|stream_options|response_format|output_config|prompt_cache|temperature|top_[pk]\b"
)
# The position of the message that an error points at.
INDEX = r"\b(?:messages|input)(?:\.|\[|', |\", ?)(\d{1,9})"
BUSY = r"overloaded|api_error|server_error|timeout|unavailable"


class _Error(NamedTuple):
    """What an error's body says."""

    message: str
    details: str = ""  # its other fields
    status: int | None = None
    generation: str = ""  # the model's words, which could say anything, and so are not matched


def classify(
    status: int | None,
    body: bytes,
    header: Header = lambda name: None,
    request: Request | None = None,
) -> ProviderError:
    """Return the error that a response describes. `status` is None for one inside a stream."""
    error, request = _parse_body(body), request or Request(b"", "")
    text = f"{error.message}\n{error.details}".lower()
    failure = _failure(status or error.status, text)
    if parameters := _refused_parameters(failure, text, request.body):
        failure = "parameter"
    match header("x-should-retry"):
        case "true" if failure in ("fatal", "rejected"):
            failure = "transient"
        case "false" if failure == "transient":
            failure = "fatal"
    index = _number([INDEX], text) if failure in ("reasoning", "image", "rejected") else None
    source = f"HTTP {status}" if status else "Error in the stream"
    return ProviderError(
        failure,
        f"{source}: {error.message or 'no reason given'}",
        status=status,
        retry_after=retry_after(header, text),
        window=_window(text) if failure == "overflow" else None,
        seq=request.seq_at(index) if request.seq_at and index is not None else None,
        parameters=parameters,
        generation=error.generation,
    )


def _refused_parameters(failure: Failure, text: str, request: bytes) -> tuple[str, ...]:
    """Return the optional parameters of the request that an error may be about."""
    if failure == "overflow":  # the limit on the reply is counted before the reply is made
        return sent_in(request, *OUTPUT_LIMITS) if re.search(OVER_RATE, text) else ()
    # These words are clear enough to overrule a match of the other failures' looser patterns.
    is_explicit = re.search(r"unsupported param|streaming is not|param:include", text)
    overruled = ("reasoning", "transient") if is_explicit else ()
    if failure not in ("fatal", "rejected", *overruled):
        return ()
    named = named_in(text, request) if re.search(REFUSES, text) else ()
    # An error that points into a message or a tool's schema is about that, and may quote anything.
    is_elsewhere = re.search(rf"{INDEX}|\btools\W\d+\W+\w+\W(parameters|input_schema)", text)
    return tuple(name for name in named if name == CACHE_MARKS or not is_elsewhere)


def _failure(status: int | None, text: str) -> Failure:
    """Classify an error by its status and its lower-case text. The first test that fits decides."""

    def says(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    # First, since these come with any status, and nothing may be tried after one.
    if says(SAFETY) and not says(BAD_CALL):
        return "safety"
    if status == 402 or says(QUOTA):
        return "quota"
    if status in (None, 400, 403, 404, 410, 422) and says(MODEL) and not says(BAD_CALL):
        return "model"
    if status in (401, 403, 407) or says(AUTH):
        return "auth"
    if says(BAD_CALL):
        return "transient" if says(BAD_OUTPUT) else "call"
    if says(OVER_RATE):
        return "overflow"
    # A limit on tokens a minute is often worded like an overflow. With 413, no wait can help.
    if status == 429 or (status != 413 and says(RATE_LIMIT)):
        return "transient"
    # Before the rest, since these come with a 413 or a 500 too.
    if says(r"image.{0,40}(exceeds|too[ _]large)|image input is not supported"):
        return "image"
    if status == 413 or says(OVERFLOW):
        return "overflow"
    if status in (408, 409) or (status or 0) >= 500 or says(BAD_OUTPUT):
        return "transient"
    if status is None and says(BUSY):
        return "transient"
    if says(REASONING):
        return "reasoning"
    if (says(PARAMETER) and not says(INDEX)) or says(r"does not support '(system|developer)'"):
        return "fatal"
    if says(IMAGE):
        return "image"
    if status is None:
        return "safety" if says("policy") else "rejected" if says("invalid_") else "transient"
    # Any other bad request is blamed on the conversation, which is what the engine can change.
    return "rejected" if status in (400, 422) else "fatal"


def _parse_body(body: bytes) -> _Error:
    text = body.decode(errors="replace")
    try:
        error: Any = json.loads(text)
        error = error[0] if isinstance(error, list) and error else error
        error = error.get("error") or error if isinstance(error, dict) else error
        fields = dict(error) if isinstance(error, dict) else {"message": error}
        message = fields.pop("message", None) or fields.pop("Message", None)
        message = message or fields.pop("detail", "")
        generation = str(fields.pop("failed_generation", None) or "")
        for holder, key in _MORE_WORDS:
            if isinstance(fields.get(holder), dict) and fields[holder].get(key):
                message = f"{message}: {fields[holder][key]}"
        details = " ".join(f"{key}:{value}" for key, value in fields.items() if value is not None)
        message = str(message) or details
    except (ValueError, RecursionError):
        return _Error(_tidy(re.sub(r"<[^<>]*>", " ", text)))
    code = fields.get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else None
    return _Error(_tidy(message), details[:MAX_MESSAGE], status, generation)


def _tidy(message: str) -> str:
    printable = "".join(c if c.isprintable() else " " for c in message[: 4 * MAX_MESSAGE])
    return " ".join(printable.split())[:MAX_MESSAGE]


def _number(patterns: Iterable[str], text: str) -> int | None:
    """Return the number that the first matching pattern captures."""
    for pattern in patterns:
        if (match := re.search(pattern, text)) and (digits := match[1].replace(",", "")):
            return int(digits)
    return None


def _window(text: str) -> int | None:
    """Return the room for input that an error names: the window less the reply's share."""
    room = (_number(WINDOWS, text) or 0) - (_number(RESERVED, text) or 0)
    return room if room > 0 else None


def retry_after(header: Header, text: str = "") -> float | None:
    """Return the seconds that a server asks to be left alone, in a header or in an error's text."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if (value := header(name)) and (seconds := _seconds(value, unit)) is not None:
            return max(0.0, seconds)
    said = re.search(r"(?:retrydelay\W+|(?:try again|retry) in )(\d{1,9}(?:\.\d+)?) ?(ms|s)", text)
    return float(said[1]) / (1000 if said[2] == "ms" else 1) if said else None


def _seconds(value: str, unit: float) -> float | None:
    """Parse a Retry-After header, which is a number or a date."""
    try:
        date = parsedate_tz(value)
        seconds = mktime_tz(date) - time.time() if date else float(value) * unit
    except (ValueError, OverflowError):
        return None
    return seconds if math.isfinite(seconds) else None
