"""schemathesis fuzzes the server from the server's own OpenAPI description."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.checkpoints import VOCAB
from tests.support.server import Server, ids

pytestmark = [pytest.mark.clients, pytest.mark.timeout(1800)]

COMPLETION_ROUTES = ["/v1/completions", "/v1/chat/completions"]
AGENT_ROUTES = ["/v1/responses", "/v1/messages"]
TOKENIZER_ROUTES = [
    "/v1/responses/input_tokens",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
]


@pytest.fixture(scope="module")
def tiny_server(tiny):
    with Server(tiny.settings | {"served_model_name": "tiny"}) as server:
        yield server


@pytest.fixture
def fuzz(tiny, tiny_server, run_tool, tmp_path):
    """Give a function that fuzzes, checks that no case did harm, and returns the responses.

    Each of its arguments has the flags of one schemathesis process, and these run side by side.
    schemathesis's own workers are threads, which now and then crash the `ast` of Python 3.11.
    """

    def run_schemathesis(flags):
        run_tool(
            "schemathesis",
            "run",
            f"{tiny_server.url}/openapi.json",
            "--checks=not_a_server_error",
            "--phases=coverage,fuzzing",
            "--seed=1",
            "--no-shrink",
            "--request-timeout=30",
            "--generation-database=none",
            "--suppress-health-check=all",
            *flags,
            env={
                "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")),
                "FUZZ_VOCAB_SIZE": str(VOCAB),
            },
        )

    def run(*flags_of_processes):
        pids = [worker["pid"] for worker in tiny_server.workers()]
        with ThreadPoolExecutor() as pool:
            list(pool.map(run_schemathesis, flags_of_processes))
        tiny_server.assert_clean()
        assert [worker["pid"] for worker in tiny_server.workers()] == pids
        assert "Traceback" not in tiny_server.log
        assert ids(tiny_server.generate([5, 6, 7], 8, ignore_eos=True)) == tiny.ref([5, 6, 7], 8)

        responses = []
        for file in tmp_path.glob("responses-*.jsonl"):
            responses += map(json.loads, file.read_text().splitlines())
        statuses = Counter(response["status"] for response in responses)
        print(f"{len(responses)} cases: {dict(statuses)}. Served: {dict(count_served(responses))}")
        assert max(statuses) < 500
        for response in responses:
            for event in response["last_events"]:
                assert not is_server_error(event), event
        return responses

    return run


def is_server_error(event):
    """Return whether an event reports a failure of the server, in the form of any of the APIs."""
    error = event.get("error") or event.get("response", {}).get("error") or {}
    return bool({error.get("type"), error.get("code")} & {"server_error", "api_error"})


def count_served(responses):
    return Counter(response["path"] for response in responses if response["status"] == 200)


def streamed_routes(responses):
    return {response["path"] for response in responses if response["last_events"]}


def only(*paths):
    return [f"--include-path={path}" for path in paths]


def test_5000_cases_on_the_completion_routes_give_no_5xx_and_no_hang(fuzz):
    # The first process takes every route that no other does. /scale would replace the workers.
    left_out = ["/scale", "/v1/chat/completions", *AGENT_ROUTES, *TOKENIZER_ROUTES]
    responses = fuzz(
        ["--max-examples=1700", *(f"--exclude-path={path}" for path in left_out)],
        ["--max-examples=1700", *only("/v1/chat/completions")],
    )

    assert len(responses) >= 5000
    served = count_served(responses)
    for path in COMPLETION_ROUTES:
        assert served[path] >= 500, path
    assert streamed_routes(responses) == set(COMPLETION_ROUTES)


def test_responses_messages_and_the_tokenizer_routes_give_no_5xx_and_no_hang(fuzz):
    responses = fuzz(
        ["--max-examples=300", *only(*AGENT_ROUTES)],
        ["--max-examples=200", *only(*TOKENIZER_ROUTES)],
    )

    served = count_served(responses)
    for path in AGENT_ROUTES + TOKENIZER_ROUTES:
        assert served[path] >= 50, path
    assert streamed_routes(responses) == set(AGENT_ROUTES)
