"""Schemathesis, over the API's own description."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from support.processes import await_rest, serving, workers

NUM_CASES = 40  # For each operation, valid and invalid.
# Random text seldom names what exists. No id for the drain does, so the cluster stays whole.
REAL_IDS = {"/admin/workers/{id}/role", "/admin/workers/{id}/profile"}


@pytest.fixture(scope="module")
def http(tiny_model):
    flags = [
        "--engine",
        "mock",
        "--mock-speedup",
        "1000",
        "--kv-transport",
        "tcp",
        "--max-model-len",
        "128",
    ]
    with serving(tiny_model, *flags) as (process, http):
        yield http
        await_rest(http)
        assert [worker["state"] for worker in workers(http)] == ["ready"] * 2
        assert "Traceback" not in process.log


@pytest.mark.slow
@pytest.mark.parametrize("mode", GenerationMode)
def test_no_generated_request_gets_a_5xx(http, mode):
    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    ids, succeeded = [worker["id"] for worker in workers(http)], set()

    def fuzz(operation):
        @settings(
            max_examples=NUM_CASES, phases=[Phase.generate], suppress_health_check=HealthCheck
        )
        @given(operation.as_strategy(generation_mode=mode), st.booleans(), st.sampled_from(ids))
        def send(case, is_real, worker):
            if is_real and case.path in REAL_IDS:
                case.path_parameters = {"id": worker}
            if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                case.body["model"] = "tiny" if is_real else case.body["model"]
            response = case.call(base_url=str(http.base_url))
            assert response.status_code < 500, response.text
            assert 'data: {"error"' not in response.text
            if response.status_code < 300:
                succeeded.add(case.path)

        send()

    for operation in (each.ok() for each in schema.get_all_operations()):
        # Any text is a valid id, so only a body or a query can be made invalid.
        if mode == GenerationMode.POSITIVE or len(operation.body) or len(operation.query):
            fuzz(operation)
    if mode == GenerationMode.POSITIVE:
        assert succeeded >= {"/v1/completions", "/v1/chat/completions", "/admin/route", *REAL_IDS}
