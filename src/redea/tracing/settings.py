"""Whether a session is traced. Nothing more is imported unless it is."""

import re
from collections.abc import Mapping
from typing import Protocol

from redea.journal.contract import Store
from redea.session.events import Event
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


class Tracer(Protocol):
    def event(self, event: Event) -> None:
        """Called once the event is durable. Never blocks."""

    async def close(self) -> None:
        """Send what is left, if that takes only a moment. The store must still be open."""


class _NoTracer:
    def event(self, event: Event) -> None:
        pass

    async def close(self) -> None:
        pass


NO_TRACER = _NoTracer()


def open_tracer(
    settings: Settings, environ: Mapping[str, str], store: Store, session: str
) -> Tracer:
    """Start to export a session and its subagents, if a collector is set."""
    if not (url := _url(settings[ENDPOINT], environ)):
        return NO_TRACER
    from redea.tracing.export import Exporter
    from redea.tracing.otlp import Collector

    return Exporter(store, session, Collector(url, environ), content=settings[CONTENT])


def _url(base: str | None, environ: Mapping[str, str]) -> str | None:
    if environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if base is None:
        if "otlp" not in (environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower():
            return None
        if whole := environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            return whole
        base = environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    return base and base.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
