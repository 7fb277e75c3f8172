"""Classifies a provider's error response. No other module reads the wording of one."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from redea.inference.contract import Failure, ProviderError

Header = Callable[[str], str | None]
SeqAt = Callable[[int], int | None]

MAX_MESSAGE = 2000

# Patterns are matched against lower case, and compiled only when something has failed.
QUOTA = (
    r"insufficient_quota|credit_balance_exhausted|spend_limit|usage[ _]limit|\bcode:1308\b"
    r"|credit balance is too low|insufficient (balance|credits)|billing_(error|hard_limit)"
    r"|quota[^\n]{0,80}perday"
)
RATE_LIMIT = r"rate[ _-]?limit|too many requests|ramp_limit|throttl|resource_exhausted"
AUTH = r"authentication_error|permission_error|invalid_api_key|api key not valid|incorrect api key"
OVERFLOW = (
    r"prompt (is )?too long|request_too_large|exceeds the context window|context_length_exceeded"
    r"|input token count.{0,40}exceeds the maximum|maximum (context|prompt) length is"
    r"|reduce the length of the messages|too large for model with|exceeded model token limit"
    r"|exceeds the available context size|greater than the context length|exceed context limit"
    r"|exceeded max context length|context_window_exceeded|exceed_context_size|\bcode:1261\b"
    r"|longer than the maximum model length|input tokens exceed the configured limit"
)
WINDOWS = (
    r"tokens > ([\d,]+) maximum",
    r"exceed context limit: [\d,]+ \+ [\d,]+ > ([\d,]+)",
    r"maximum (?:context|prompt|model) length (?:is|of) (?:only )?([\d,]+)",
    r"maximum number of tokens allowed \(?([\d,]+)",
    r"too large for model with ([\d,]+)",
    r"(?:model token limit:|configured limit of|while limit is) ([\d,]+)",
    r"available context size \(([\d,]+)",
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
BAD_OUTPUT = r"tool_use_failed|output_parse_failed|failed to parse tool call"
PARAMETER = (
    r"model_not_found|not_found_error|(unknown|invalid|unsupported) model|\bparam:model\b"
    r"|model.{0,80}(not found|not exist|decommissioned)|not a valid model"
    r"|data retention|location is not supported"
    r"|(unknown|unsupported|unrecognized)[ _](parameter|request argument|value)"
    r"|extra inputs|cannot find field|property \S+ is unsupported|anthropic-(version|beta)"
    r"|\btools\W{1,3}\d|tool[ _]choice|not support (tools|thinking)|--jinja|schema|grammar"
    r"|max_(\w+_)?tokens|budget_tokens|effort|thinking\.\w|adaptive thinking|reasoning\.\w"
    r"|stream_options|response_format|output_config|prompt_cache|temperature|top_[pk]\b"
)
INDEX = r"\b(?:messages|input)(?:\.|\[|', |\", ?)(\d{1,9})"
BUSY = r"overloaded|api_error|server_error|timeout|unavailable"


def classify(
    status: int | None,
    body: bytes,
    header: Header = lambda name: None,
    seq_at: SeqAt | None = None,
) -> ProviderError:
    """Return the error that a response describes. `status` is None for one inside a stream."""
    message, details, code = _parse_body(body)
    text = f"{message}\n{details}".lower()
    failure = _failure(status or code, text)
    match header("x-should-retry"):
        case "true" if failure in ("fatal", "rejected"):
            failure = "transient"
        case "false" if failure == "transient":
            failure = "fatal"
    index = _number([INDEX], text) if failure in ("reasoning", "image", "rejected") else None
    return ProviderError(
        failure,
        f"{f'HTTP {status}' if status else 'Error in the stream'}: {message or 'no reason given'}",
        retry_after=_retry_after(header, text),
        window=_window(text) if failure == "overflow" else None,
        seq=seq_at(index) if seq_at and index is not None else None,
    )


def _failure(status: int | None, text: str) -> Failure:
    def says(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    if status == 402 or says(QUOTA):
        return "quota"
    if status in (401, 403, 407) or says(AUTH):
        return "auth"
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
    if says(PARAMETER) and not says(INDEX):
        return "fatal"
    if says(IMAGE):
        return "image"
    if status is None:
        return "rejected" if says(r"invalid_|policy") else "transient"
    # Any other bad request is blamed on the conversation, which is what the engine can change.
    return "rejected" if status in (400, 422) else "fatal"


def _parse_body(body: bytes) -> tuple[str, str, int | None]:
    """Return an error's message, its other fields as text, and an HTTP status among them."""
    text = body.decode(errors="replace")
    try:
        error: Any = json.loads(text)
        error = error[0] if isinstance(error, list) and error else error
        error = error.get("error") or error if isinstance(error, dict) else error
        fields = dict(error) if isinstance(error, dict) else {"message": error}
        message = fields.pop("message", None) or fields.pop("detail", "")
        fields.pop("failed_generation", None)  # the model's words, which could say anything
        upstream = fields.get("metadata")  # a router's note of what its own provider said
        if isinstance(upstream, dict) and upstream.get("raw"):
            message = f"{message}: {upstream['raw']}"
        details = " ".join(f"{key}:{value}" for key, value in fields.items() if value is not None)
        message = str(message) or details
    except (ValueError, RecursionError):
        return _tidy(re.sub(r"<[^<>]*>", " ", text)), "", None
    code = fields.get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else None
    return _tidy(message), details[:MAX_MESSAGE], status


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


def _retry_after(header: Header, text: str) -> float | None:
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
