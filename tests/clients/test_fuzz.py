"""schemathesis fuzzes the server from the server's own OpenAPI description."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support.checkpoints import VOCAB
from tests.support.server import Server, ids

pytestmark = pytest.mark.clients

MIN_CASES = 5000


@pytest.mark.timeout(1800)
def test_5000_cases_give_no_5xx_and_no_hang(tiny, run_tool, tmp_path):
    with Server(tiny.settings | {"served_model_name": "tiny"}) as server:
        pids = [worker["pid"] for worker in server.workers()]
        run_tool(
            "schemathesis",
            "run",
            f"{server.url}/openapi.json",
            "--workers=2",
            "--checks=not_a_server_error",
            "--phases=coverage,fuzzing",
            "--max-examples=1700",
            "--seed=1",
            "--no-shrink",
            "--request-timeout=30",
            "--generation-database=none",
            "--suppress-health-check=all",
            "--exclude-path=/scale",  # the server would do as asked, and replace its workers
            env={
                "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")),
                "FUZZ_VOCAB_SIZE": str(VOCAB),
            },
        )
        server.assert_clean()
        assert [worker["pid"] for worker in server.workers()] == pids
        assert "Traceback" not in server.log
        assert ids(server.generate([5, 6, 7], 8, ignore_eos=True)) == tiny.ref([5, 6, 7], 8)

    lines = (tmp_path / "responses.jsonl").read_text().splitlines()
    responses = [json.loads(line) for line in lines]
    statuses = Counter(response["status"] for response in responses)
    served = Counter(response["path"] for response in responses if response["status"] == 200)
    print(f"{len(responses)} cases: {dict(statuses)}. Served: {dict(served)}")
    assert len(responses) >= MIN_CASES
    assert max(statuses) < 500
    assert served["/v1/completions"] >= MIN_CASES // 10
    assert served["/v1/chat/completions"] >= MIN_CASES // 10

    # schemathesis hangs up after 20 events, so a stream need not end with [DONE].
    events = []
    for response in responses:
        events += [event for event in response["last_events"] if event.startswith("data: {")]
    assert events
    for event in events:
        error = json.loads(event.removeprefix("data: ")).get("error", {})
        assert error.get("type") != "server_error", error
