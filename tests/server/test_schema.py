"""The API against its own OpenAPI document, with Schemathesis."""

import json

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from redea.server.app import ROUTES
from redea.server.openapi import openapi_document
from tests.support.cli import call, say

pytestmark = pytest.mark.slow

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


def test_generated_requests_get_documented_answers_and_none_without_a_token(serve):
    server = serve([call("write", path="a", content="a"), say("Ok.")], "--rate", "10000")
    server.begin()
    server.await_status("done")
    public = [route for route in ROUTES if route.public]
    assert server.ask("/openapi.json").body == json.loads(json.dumps(openapi_document(public)))
    schema = schemathesis.openapi.from_dict(openapi_document(ROUTES))  # the page's routes too
    schema.config.update(base_url=server.url)
    schema.validate()
    schema.config.generation.update(with_security_parameters=False)
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) == len(ROUTES)
    endless = {route.path for route in ROUTES if route.media == "text/event-stream"}
    for operation in sorted(operations, key=lambda each: each.method.upper() != "GET"):
        session = {"id": "none" if operation.path in endless else "s"}
        for mode in schemathesis.GenerationMode:
            try_out(operation, mode, session if "{id}" in operation.path else {}, server.driver)


def try_out(operation, mode, place, token):
    @hypothesis.settings(
        max_examples=25 if operation.path.endswith("commands") else 4,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def check(case):
        case.path_parameters = {**(case.path_parameters or {}), **place}
        assert case.call().status_code in (401, 429)  # requests without a token have a low limit
        answer = case.call(headers={"Authorization": f"Bearer {token}"})
        assert answer.status_code != 401
        case.validate_response(answer, checks=CHECKS)

    takes_input = operation.body or operation.query
    if takes_input or mode is schemathesis.GenerationMode.POSITIVE:
        check()
