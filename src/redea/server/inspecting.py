"""The routes that show a driver more than the transcript: live output, and the model's input."""

from msgspec import Struct

from redea.server.routing import ApiCall, Seq, route
from redea.views.model_input import CompactionView, ModelRequest


class JobNumber(Struct):
    job: Seq


@route("GET", "/v1/sessions/{id}/jobs/{job}/output", driver=True, media="text/plain")
async def get_job_output(call: ApiCall, query: JobNumber) -> str:
    """All the output of a job so far."""
    return await call.client.job_output(call.session, query.job)


@route("GET", "/v1/sessions/{id}/command/output", driver=True, media="text/plain")
async def get_command_output(call: ApiCall) -> str:
    """All the output so far of the command that runs in the foreground."""
    return await call.client.job_output(call.session, None)


class Reply(Struct):
    seq: Seq | None = None


@route("GET", "/v1/sessions/{id}/request", driver=True)
async def get_request(call: ApiCall, query: Reply) -> ModelRequest:
    """The request that led to the reply with this `seq`, by default the latest."""
    return await call.client.request(call.session, query.seq)


class Cut(Struct):
    seq: Seq


@route("GET", "/v1/sessions/{id}/compactions/{seq}", driver=True)
async def get_compaction(call: ApiCall, query: Cut) -> CompactionView:
    """A compaction's summary, and what it replaced."""
    return await call.client.compaction(call.session, query.seq)
