"""What an exception from a user's function means."""

import os
import traceback

from redea.errors import RedeaError
from redea.extensions.messages import Failure
from redea.session.messages import valid

# By package and class, so that none has to be imported. Subclasses count.
_TIMEOUTS = {
    "builtins.TimeoutError",
    "subprocess.TimeoutExpired",
    "requests.Timeout",
    "httpx.TimeoutException",
    "urllib3.TimeoutError",
}
_BROKEN = {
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
_GATEWAY: dict[object, Failure] = {502: "connection", 504: "timeout"}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = os.path.dirname(traceback.__file__) + os.sep


def classify(error: BaseException, depth: int = 8) -> Failure:
    """Anything but "error" is a lost reply, which does not prove that nothing happened."""
    kinds = {
        f"{kind.__module__.partition('.')[0].replace('httpx2', 'httpx')}.{kind.__name__}"
        for kind in type(error).__mro__
    }
    if kinds & _TIMEOUTS:
        return "timeout"
    if kinds & _BROKEN:
        return "connection"
    if "urllib.HTTPError" in kinds:
        return _GATEWAY.get(getattr(error, "code", None), "error")
    if kinds & {"requests.HTTPError", "httpx.HTTPStatusError"}:
        return _GATEWAY.get(getattr(getattr(error, "response", None), "status_code", 0), "error")
    wraps = kinds & {"urllib.URLError", "urllib3.MaxRetryError"}
    inner = getattr(error, "exceptions", [getattr(error, "reason") if wraps else error.__cause__])  # noqa: B009
    causes = inner if depth and isinstance(inner, list | tuple) else ()
    found = (classify(cause, depth - 1) for cause in causes if isinstance(cause, BaseException))
    return next((failure for failure in found if failure != "error"), "error")


def explain(error: BaseException) -> str:
    """One message, with the last place in the user's own code."""
    kind = type(error).__name__
    text = str(error) if isinstance(error, RedeaError) else f"{kind}: {error}".removesuffix(": ")
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = frame.f_code.co_filename
        if not path.startswith((_PACKAGE, _LIBRARY, "<frozen")) and "site-packages" not in path:
            return valid(f"{text} ({os.path.basename(path)}, line {line})")
    return valid(text)
