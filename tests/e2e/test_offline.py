"""`LLM` and `run-batch` give the answers of a real 1P1D server."""

import subprocess

import pytest

from splitflash import LLM, SamplingParams
from tests.offline.batch_files import read_results, request_line, write_lines
from tests.support.rig import random_prompt
from tests.support.server import COMMAND, flags, ids, trace, user

SETTINGS = {"speculative.adaptive": False, "served_model_name": "tiny", "decode.threads": 1}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(**tiny.settings | SETTINGS)


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {"temperature": 0.7, "top_k": 20, "seed": 5, "presence_penalty": 0.3}],
    ids=["greedy", "seeded"],
)
def test_llm_gives_the_servers_token_ids_and_accepts_the_same_drafts(server, llm, fields):
    params = SamplingParams(max_tokens=40, **fields)
    prompts = [random_prompt(length) for length in (5, 12, 70)]
    conversation = user("héllo")
    outputs = llm.generate(prompts, params) + llm.chat(conversation, params)

    num_accepted_drafts = 0
    for prompt, output in zip([*prompts, conversation], outputs, strict=True):
        reply = server.generate(prompt, 40, **fields)
        (answer,) = output.outputs
        assert reply["meta_info"]["route"] == "disaggregated"
        assert answer.token_ids == ids(reply)
        assert answer.spec_accepted_per_step == trace(reply)
        num_accepted_drafts += sum(count - 1 for count in answer.spec_accepted_per_step)
    assert num_accepted_drafts > 0


def test_llm_gives_the_servers_choices_and_logprobs(server, llm):
    fields = {"temperature": 1, "seed": 3, "n": 3, "logprobs": 2}
    choices = server.generate("héllo", 20, **fields)["choices"]
    (output,) = llm.generate("héllo", SamplingParams(max_tokens=20, **fields))
    assert len({answer.text for answer in output.outputs}) > 1
    for answer, choice in zip(output.outputs, choices, strict=True):
        assert (answer.text, answer.token_ids) == (choice["text"], choice["token_ids"])
        assert answer.finish_reason == choice["finish_reason"]
        positions = zip(answer.token_ids, answer.logprobs, strict=True)
        logprobs = [position[token_id].logprob for token_id, position in positions]
        assert logprobs == choice["logprobs"]["token_logprobs"]


def test_run_batch_writes_the_same_results_with_a_model_as_with_a_url(tiny, server, tmp_path):
    shared = {"model": "tiny", "max_tokens": 12, "return_token_ids": True}
    lines = [
        request_line("chat", messages=user("héllo"), temperature=0, logprobs=True, **shared),
        request_line("seeded", prompt=["a", "b"], n=2, seed=1, stream=True, **shared),
        request_line("echo", temperature=0, echo=True, logprobs=1, **shared),
        request_line("refused", top_p=7, **shared),
        "not JSON",
    ]
    input_path = write_lines(tmp_path / "in.jsonl", lines)

    def run_batch(output_path, *arguments):
        command = [*COMMAND, "run-batch", "-i", input_path, "-o", output_path, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, ""), done.stderr
        assert "5 of 5 lines have a result" in done.stderr
        results = {result["custom_id"]: result for result in read_results(output_path)}
        for result in results.values():
            if not result["error"]:
                # These two depend on the time, and on what the server has been asked before.
                del result["response"]["body"]["created"]
                del result["response"]["body"]["usage"]["prompt_tokens_details"]
        return results

    remote = run_batch(tmp_path / "remote.jsonl", "--url", server.url)
    local = run_batch(tmp_path / "local.jsonl", *flags(tiny.settings | SETTINGS))
    assert local == remote
    assert {custom_id for custom_id in local if local[custom_id]["error"]} == {"refused", None}
    server.assert_clean(fallbacks=None)
