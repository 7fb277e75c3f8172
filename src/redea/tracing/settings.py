"""The settings of tracing, and the collector that they and the environment name."""

import re
from collections.abc import Mapping

from redea.settings.declare import Setting, Settings


def _check_endpoint(url: str | None) -> None:
    if url and not re.fullmatch(r"https?://[^/@\s?#]+(/[^\s?#]*)?", url):
        raise ValueError(
            "It must be a plain URL such as http://localhost:4318. "
            "Credentials go in OTEL_EXPORTER_OTLP_HEADERS"
        )


ENDPOINT: Setting[str | None] = Setting(
    "trace.endpoint",
    str | None,
    None,
    "An OTLP collector over HTTP, such as http://localhost:4318, that is sent the session's trace. "
    'By default OTEL_EXPORTER_OTLP_ENDPOINT decides; "" turns tracing off.',
    check=_check_endpoint,
)
CONTENT: Setting[bool] = Setting(
    "trace.content",
    bool,
    False,
    "Put prompts, replies, and the arguments and results of calls in the trace.",
    guard=lambda current, wanted: not wanted,
)


def collector_url(settings: Settings, environ: Mapping[str, str]) -> str:
    """Return the URL that spans are posted to. It is empty if tracing is off."""
    if environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return ""
    if (base := settings[ENDPOINT]) is None:
        if "otlp" not in (environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower():
            return ""
        if whole := environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            return whole
        base = environ.get("OTEL_EXPORTER_OTLP_ENDPOINT", "")
    return base and base.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
