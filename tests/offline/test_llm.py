"""`LLM` runs the tiny model in this process. tests/e2e/test_offline.py compares it to a server."""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import splitflash
from splitflash import LLM, SamplingParams
from splitflash.errors import SetupError
from splitflash.messages import Constraints, Submit
from splitflash.offline import llm as llm_module
from tests.support.checkpoints import edited_copy
from tests.support.rig import random_prompt
from tests.support.server import user

MAX_RUNNING = 4


def greedy(max_tokens=20, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **fields)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(
        tiny.model,
        draft=tiny.draft,
        speculative={"adaptive": False},
        kv_cache={"page_size": 16, "max_tokens": 2048},
        scheduler={"max_running": MAX_RUNNING},
        decode={"threads": 1},
    )


@pytest.fixture
def worker(llm):
    return llm._engine.worker


def assert_idle(worker):
    status = worker.status()
    assert (status.running, status.waiting, status.pages_in_use) == (0, 0, 0)


def test_outputs_match_transformers_in_the_order_of_the_prompts(tiny, llm, worker, capfd):
    prompts = [random_prompt(5 + 3 * seed, seed) for seed in range(3 * MAX_RUNNING)]
    # Later prompts ask for fewer tokens, and so finish first.
    all_params = [greedy(30 - 2 * index, ignore_eos=True) for index in range(len(prompts))]
    outputs = llm.generate(prompts, all_params)

    for prompt, params, output in zip(prompts, all_params, outputs, strict=True):
        assert (output.prompt, output.prompt_token_ids) == (None, prompt)
        assert output.outputs[0].token_ids == tiny.ref(prompt, params.max_tokens)
    assert max(max(output.outputs[0].spec_accepted_per_step, default=0) for output in outputs) > 1
    assert_idle(worker)
    assert capfd.readouterr() == ("", ""), "the progress bar is only for a terminal"


def test_a_prompt_may_have_any_of_vllms_forms(llm):
    (expected,) = llm.generate("héllo", greedy())
    assert expected.prompt == "héllo"
    token_ids = expected.prompt_token_ids
    forms = [
        {"prompt": "héllo"},
        token_ids,
        {"prompt_token_ids": token_ids},
        np.array(token_ids),
        torch.tensor(token_ids),
    ]
    alone = [output for form in forms for output in llm.generate(form, greedy())]
    together = llm.generate(iter(forms), greedy())
    assert len(alone) == len(together) == len(forms)
    for output in alone + together:
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    assert llm.generate([]) == []


def test_chat_applies_the_template_to_one_conversation_or_many(llm):
    (one,) = llm.chat(user("hi"), greedy())
    assert one.prompt == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    (continued,) = llm.generate(one.prompt, greedy())
    assert one.outputs[0].token_ids == continued.outputs[0].token_ids

    many = llm.chat([user("other"), user("hi")], greedy())
    assert many[1].outputs[0].text == one.outputs[0].text != many[0].outputs[0].text

    tools = [{"type": "function", "function": {"name": "tell_the_time"}}]
    assert "tell_the_time" in llm.chat(user("hi"), greedy(1), tools=tools)[0].prompt


def test_a_stop_string_ends_the_answer_and_its_job(llm, worker):
    params = greedy(300, stop="STOP", structured_outputs={"regex": "abc STOP [a-z]{200}"})
    (answer,) = llm.generate("hi", params)[0].outputs
    assert (answer.text, answer.finish_reason, answer.stop_reason) == ("abc ", "stop", "STOP")
    llm.generate("hi", greedy(1))  # This commits the step that was in flight at the stop.
    assert_idle(worker)


def test_structured_outputs_are_enforced(llm):
    schema = {
        "properties": {"unit": {"enum": ["C", "F"]}},
        "required": ["unit"],
        "additionalProperties": False,
        "type": "object",
    }
    (output,) = llm.chat(user("hi"), greedy(40, structured_outputs={"json": schema}))
    assert json.loads(output.outputs[0].text)["unit"] in ("C", "F")


def test_logprobs_match_transformers(tiny, llm):
    prompt = random_prompt(9)
    (output,) = llm.generate(prompt, greedy(6, logprobs=2, prompt_logprobs=0))
    (answer,) = output.outputs
    token_ids = prompt + answer.token_ids
    with torch.no_grad():
        expected = tiny.target(torch.tensor([token_ids])).logits[0].log_softmax(-1)

    assert output.prompt_logprobs[0] is None
    positions = output.prompt_logprobs[1:] + answer.logprobs
    for row, token_id, position in zip(expected[:-1], token_ids[1:], positions, strict=True):
        assert next(iter(position)) == token_id
        for each_id, entry in position.items():
            assert entry.logprob == pytest.approx(row[each_id].item(), abs=1e-3)
    for position in answer.logprobs:
        assert [entry.rank for entry in position.values()] == [1, 2]
    chosen = [
        position[each].logprob
        for each, position in zip(answer.token_ids, answer.logprobs, strict=True)
    ]
    assert answer.cumulative_logprob == pytest.approx(sum(chosen))


def test_only_absent_params_take_the_models_defaults(tiny, tmp_path):
    folder = edited_copy(tiny.model, tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 7}')
    llm = LLM(folder, draft="none", max_model_len=64, decode={"threads": 1})
    prompt = random_prompt(9)
    assert llm.generate(prompt)[0].outputs[0].token_ids == tiny.ref(prompt, 7)

    (output,) = llm.generate(prompt, SamplingParams(n=4, seed=0, ignore_eos=True))
    assert len({tuple(answer.token_ids) for answer in output.outputs}) > 1
    assert {len(answer.token_ids) for answer in output.outputs} == {SamplingParams().max_tokens}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": "2"}, "n:"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"structured_outputs": {"lark": "a"}}, "structured_outputs.lark"),
    ],
)
def test_invalid_sampling_params_are_refused_at_once(fields, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**fields)


@pytest.mark.parametrize(
    ("method", "inputs", "params", "error_type", "message"),
    [
        ("generate", ["fine", ""], greedy(), ValueError, "prompts[1]: The prompt is empty"),
        ("generate", ["fine", [999]], greedy(), ValueError, "prompts[1]: prompt: token ids"),
        ("generate", ["fine", "a" * 700], greedy(), ValueError, "maximum context length"),
        ("generate", ["fine", "\ud800"], greedy(), ValueError, "prompts[1]"),
        ("generate", ["fine", None], greedy(), TypeError, "prompts[1]: A prompt is"),
        ("generate", [["a", "b"]], greedy(), TypeError, "prompts[0]: A prompt is"),
        ("generate", b"bytes", greedy(), TypeError, "prompts[0]"),
        ("generate", user("hi"), greedy(), TypeError, "use `chat`"),
        ("generate", ["a", "b"], [greedy()], ValueError, "2 prompts, but 1 sampling_params"),
        ("generate", "a", {"temperature": 0}, TypeError, "SamplingParams"),
        ("chat", "hi", greedy(), TypeError, "list of messages"),
        ("chat", [user("a"), [{"role": "cat"}]], greedy(), ValueError, "conversations[1]: mess"),
    ],
)
def test_bad_input_is_refused_before_any_step(
    llm, worker, monkeypatch, method, inputs, params, error_type, message
):
    plans = []
    monkeypatch.setattr(worker.engine, "on_plan", plans.append)
    with pytest.raises(error_type, match=re.escape(message)):
        getattr(llm, method)(inputs, params)
    assert plans == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decode": {"tensor_parallel": 2}}, "decode.tensor_parallel=2 cannot apply"),
        ({"decode": {"replicas": 2}}, "decode.replicas=2 cannot apply"),
        ({"prefill": {"replicas": 1}}, "prefill.replicas cannot apply"),
        ({"cluster": {"ray_address": "auto"}}, "cluster.ray_address cannot apply"),
        ({"tensor_parallel_size": 2}, "decode.tensor_parallel=2 cannot apply"),
        ({"speculative_config": {"method": "medusa"}}, "'medusa' is not supported"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(tiny, settings, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny.model, **settings)


def test_a_grammar_that_fails_midway_costs_no_other_answer(tiny, llm, worker, monkeypatch):
    prepare_request = llm_module.prepare_request

    def prepare_with_broken_grammar(model, body, request_id):
        request = prepare_request(model, body, request_id)
        if body.prompt == "broken":
            broken = Constraints(grammar="start: undefined_rule")
            request.jobs[0] = replace(request.jobs[0], constraints=broken)
        return request

    monkeypatch.setattr(llm_module, "prepare_request", prepare_with_broken_grammar)
    prompt = random_prompt(9)
    failed, fine = llm.generate(["broken", prompt], [greedy(n=2), greedy()])
    assert [answer.finish_reason for answer in failed.outputs] == ["error", "error"]
    assert fine.outputs[0].token_ids == tiny.ref(prompt, 20)
    assert_idle(worker)


@pytest.fixture
def ctrl_c_raises():
    """A shell starts a background job with SIGINT ignored, and Python then installs no handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_aborts_the_requests_and_leaves_the_llm_usable(tiny, llm, worker, monkeypatch):
    plans = []

    def interrupt_at_third_step(plan):
        plans.append(plan)
        if len(plans) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(worker.engine, "on_plan", interrupt_at_third_step)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 20, greedy(600, n=2, ignore_eos=True))

    prompt = random_prompt(9)
    assert llm.generate(prompt, greedy())[0].outputs[0].token_ids == tiny.ref(prompt, 20)
    assert_idle(worker)


def test_threads_may_share_an_llm(tiny, llm):
    prompts = [random_prompt(9, seed) for seed in range(4)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        all_outputs = list(pool.map(lambda prompt: llm.generate(prompt, greedy()), prompts))
    for prompt, (output,) in zip(prompts, all_outputs, strict=True):
        assert output.outputs[0].token_ids == tiny.ref(prompt, 20)


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(splitflash, "AsyncLLM")


SCRIPT = """
import sys
import splitflash
from splitflash import SamplingParams
assert "torch" not in sys.modules

from splitflash import LLM
llm = LLM(sys.argv[1], draft=sys.argv[2], decode={"threads": 1})
print(llm.generate([5, 6, 7], SamplingParams(temperature=0))[0].outputs[0].token_ids)
assert not [name for name in sys.modules if name.split(".")[0].startswith(("ray", "nixl"))]
"""


def test_a_script_imports_neither_ray_nor_nixl_and_exits_cleanly(tiny):
    command = [sys.executable, "-c", SCRIPT, tiny.model, tiny.draft]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == tiny.ref([5, 6, 7], SamplingParams().max_tokens)


def test_vllms_usual_keywords_reach_the_engine(tiny):
    llm = LLM(
        tiny.model,
        draft="none",
        dtype="half",
        max_num_seqs=3,
        max_num_batched_tokens=50,
        block_size=64,
        enable_prefix_caching=False,
        tensor_parallel_size=1,
        gpu_memory_utilization=0.5,
        enforce_eager=True,
        trust_remote_code=True,
    )
    spec = llm._engine.worker.engine.spec
    (pool,) = spec.cache.pools
    assert (spec.dtype, spec.limits.max_running, spec.limits.max_batch_tokens) == ("float16", 3, 50)
    assert (pool.page_size, pool.caches_prefixes) == (64, False)


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [("seed", "SamplingParams"), ("flux_capacitor", "lists the settings"), ("dtyp", "mean dtype")],
)
def test_an_unknown_keyword_gets_no_misleading_advice(tiny, keyword, advice):
    with pytest.raises(SetupError, match=advice):
        LLM(tiny.model, **{keyword: 1})


def test_a_numpy_integer_can_name_a_biased_token(llm):
    (output,) = llm.generate([5, 6], greedy(3, logit_bias={np.int64(7): 100}))
    assert output.outputs[0].token_ids == [7, 7, 7]


def test_prompts_of_a_lower_priority_are_sent_first(llm, worker, monkeypatch):
    priorities = []
    receive = worker.receive

    def record_priority(sender, message):
        if isinstance(message, Submit):
            priorities.append(message.job.priority)
        receive(sender, message)

    monkeypatch.setattr(worker, "receive", record_priority)
    outputs = llm.generate(["a", "b", "c"], greedy(1), priority=[2, -1, 0])
    assert priorities == [-1, 0, 2]
    assert [output.prompt for output in outputs] == ["a", "b", "c"]
    with pytest.raises(ValueError, match="3 prompts, but 1 priorities"):
        llm.generate(["a", "b", "c"], priority=[0])
