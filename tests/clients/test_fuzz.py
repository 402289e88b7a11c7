"""schemathesis against the server's own OpenAPI description."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.support.checkpoints import VOCAB
from tests.support.server import Server, ids

pytestmark = pytest.mark.clients

CASES = 5000


@pytest.mark.timeout(1800)
def test_5000_cases_give_no_5xx_and_no_hang(tiny, tool, tmp_path):
    with Server(tiny.settings | {"served_model_name": "tiny"}) as server:
        pids = [worker["pid"] for worker in server.workers()]
        tool(
            "schemathesis",
            *("run", f"{server.url}/openapi.json", "--workers=2", "--checks=not_a_server_error"),
            *("--phases=coverage,fuzzing", "--max-examples=1700", "--seed=1", "--no-shrink"),
            *("--request-timeout=30", "--generation-database=none", "--suppress-health-check=all"),
            "--exclude-path=/scale",  # it would do as asked, and replace the workers
            SCHEMATHESIS_HOOKS=str(Path(__file__).with_name("fuzz_hooks.py")),
            FUZZ_VOCAB=str(VOCAB),
        )
        server.assert_clean()
        assert [worker["pid"] for worker in server.workers()] == pids
        assert "Traceback" not in server.log
        assert ids(server.generate([5, 6, 7], 8, ignore_eos=True)) == tiny.ref([5, 6, 7], 8)

    responses = list(map(json.loads, (tmp_path / "responses.jsonl").read_text().splitlines()))
    statuses = Counter(status for _, status, _ in responses)
    served = Counter(path for path, status, _ in responses if status == 200)
    print(f"{len(responses)} cases: {dict(statuses)}. Served: {dict(served)}")
    assert len(responses) >= CASES
    assert max(statuses) < 500
    assert min(served["/v1/completions"], served["/v1/chat/completions"]) >= CASES // 10
    # schemathesis hangs up after 20 events, so a stream need not end with [DONE].
    events = [event for *_, ending in responses for event in ending if event.startswith("data: {")]
    assert events
    errors = [json.loads(event.removeprefix("data: ")).get("error", {}) for event in events]
    assert not [error for error in errors if error.get("type") == "server_error"]
