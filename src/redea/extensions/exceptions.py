"""Describes an exception from a user's code, and tells whether the call may have taken effect."""

import os
import traceback

from redea.errors import RedeaError
from redea.extensions import messages as m
from redea.session.messages import valid

# Exception classes by package and name, so that none has to be imported. Subclasses match too.
_TIMEOUT_ERRORS = {
    "builtins.TimeoutError",
    "subprocess.TimeoutExpired",
    "requests.Timeout",
    "httpx.TimeoutException",
    "urllib3.TimeoutError",
}
_CONNECTION_ERRORS = {
    "builtins.ConnectionError",
    "redea.SandboxError",
    "ssl.SSLEOFError",
    "http.IncompleteRead",
    "http.BadStatusLine",
    "requests.ConnectionError",
    "requests.ChunkedEncodingError",
    "httpx.NetworkError",
    "httpx.RemoteProtocolError",
    "urllib3.ProtocolError",
    "aiohttp.ClientConnectionError",
    "aiohttp.ClientPayloadError",
}
_GATEWAY_STATUSES: dict[object, m.Failure] = {502: "connection", 504: "timeout"}
_NOT_USER_CODE = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(traceback.__file__) + os.sep,
    "<frozen",
)


def describe_error(error: BaseException) -> str:
    """Return an exception's message, with the last line of the user's own code that it passed."""
    kind = type(error).__name__
    text = str(error) if isinstance(error, RedeaError) else f"{kind}: {error}".removesuffix(": ")
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_USER_CODE) and "site-packages" not in path:
            return valid(f"{text} ({os.path.basename(path)}, line {line})")
    return valid(text)


def classify_error(error: BaseException, depth: int = 8) -> m.Failure:
    """Tell a plain "error" from a lost reply, after which the call may have taken effect."""
    kinds = {
        f"{kind.__module__.partition('.')[0].replace('httpx2', 'httpx')}.{kind.__name__}"
        for kind in type(error).__mro__
    }
    if kinds & _TIMEOUT_ERRORS:
        return "timeout"
    if kinds & _CONNECTION_ERRORS:
        return "connection"
    if "urllib.HTTPError" in kinds:
        return _GATEWAY_STATUSES.get(getattr(error, "code", None), "error")
    if kinds & {"requests.HTTPError", "httpx.HTTPStatusError"}:
        response = getattr(error, "response", None)
        return _GATEWAY_STATUSES.get(getattr(response, "status_code", None), "error")
    has_reason = kinds & {"urllib.URLError", "urllib3.MaxRetryError"}
    cause = getattr(error, "reason", None) if has_reason else error.__cause__
    inner = getattr(error, "exceptions", [cause])  # a group has several
    causes = inner if depth and isinstance(inner, list | tuple) else ()
    found = (classify_error(one, depth - 1) for one in causes if isinstance(one, BaseException))
    return next((failure for failure in found if failure != "error"), "error")
