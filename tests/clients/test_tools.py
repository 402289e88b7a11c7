"""The benchmarks and evaluations that people run against vLLM and SGLang work unchanged."""

import json
import re

import pytest

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "the city of Zürich"]),
    ("What is two plus two?", ["4", "five", "22, or a little more"]),
    ("How do you write Japan in Japanese?", ["日本", "Nippon 🗾", "France"]),
    ("Ann has a cat, and Bob has a dog. " * 8 + "Who has the dog?", ["Bob", "Ann", "No one does"]),
]
LM_EVAL_DATASET = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}},
    "test_split": "test",
    "doc_to_text": "Question: {{question}}\nAnswer:",
}
LM_EVAL_TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_guidellm_completes_every_request_at_its_length(server, run_tool, tmp_path):
    num_answers_before = server.metrics()["vllm:request_success_total"]
    run_tool(
        "guidellm",
        "run",
        "--disable-progress",
        f"--backend=kind=openai_http,target={server.url}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=8",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=12",
        "--output=kind=json,path=report.json",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    print(metrics["request_totals"])
    assert server.metrics()["vllm:request_success_total"] == num_answers_before + 8
    # On a busy machine, guidellm may shut down just before it records its last result.
    assert metrics["request_totals"]["successful"] in (7, 8)
    assert metrics["request_totals"]["errored"] == metrics["request_totals"]["incomplete"] == 0
    lengths = metrics["output_token_count"]["successful"]
    assert lengths["min"] == lengths["max"] == 12
    assert metrics["time_to_first_token_ms"]["successful"]["min"] > 0
    server.assert_clean()


def test_lm_eval_equals_its_own_hf_back_end(server, run_tool, tmp_path):
    records = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    write_jsonl(tmp_path / "quiz.jsonl", records)
    for name, task in LM_EVAL_TASKS.items():
        # A line of JSON is also a YAML file.
        write_jsonl(tmp_path / "tasks" / f"{name}.yaml", [{"task": name} | LM_EVAL_DATASET | task])

    def evaluate(back_end, model_args):
        """Return the back end's responses, by task."""
        run_tool(
            "lm-eval",
            "run",
            f"--model={back_end}",
            f"--model_args={model_args}",
            "--device=cpu",
            "--tasks=choose,write",
            "--include_path=tasks",
            "--batch_size=4",
            "--log_samples",
            f"--output_path={back_end}",
        )
        responses = {name: [] for name in LM_EVAL_TASKS}
        for name in LM_EVAL_TASKS:
            (samples_file,) = (tmp_path / back_end).rglob(f"samples_{name}_*.jsonl")
            for line in samples_file.read_bytes().splitlines():
                responses[name] += json.loads(line)["filtered_resps"]
        return responses

    url = f"{server.url}/v1/completions"
    served = evaluate("local-completions", f"model={server.model},base_url={url}")
    expected = evaluate("hf", f"pretrained={server.model},dtype=float32")

    assert len(served["choose"]) == sum(len(choices) for _, choices in QUESTIONS)
    for response, expected_response in zip(served["choose"], expected["choose"], strict=True):
        log_likelihood, is_greedy = response
        expected_log_likelihood, expected_is_greedy = expected_response
        assert float(log_likelihood) == pytest.approx(float(expected_log_likelihood), abs=1e-3)
        assert is_greedy == expected_is_greedy
    assert served["write"] == expected["write"]
    assert "Paris" in served["write"][0]
    server.assert_clean()


def test_dflashs_benchmark_reads_our_acceptance_length(server, run_tool, tmp_path):
    # `datasets` prefers a folder to the hub's data set of the same name.
    folder = tmp_path / "HuggingFaceH4" / "MATH-500"
    write_jsonl(folder / "test.jsonl", [{"problem": f"What is {n} + 7?"} for n in range(6)])
    num_prompts = 4
    max_tokens = 24
    report = run_tool(
        "dflash",
        "benchmark",
        "openai",
        f"--base-url={server.url}",
        f"--model={server.model}",
        "--dataset=math500",
        f"--num-prompts={num_prompts}",
        "--concurrency=2",
        f"--max-new-tokens={max_tokens}",
    )
    print(report)
    lines = re.findall(r"^(.+): +([\d.]+)$", report, re.MULTILINE)
    figures = {name: float(value) for name, value in lines}
    assert figures["Accept length"] > 1
    assert 0 < figures["Spec verify ct"] < figures["Output tokens"] <= num_prompts * max_tokens
    server.assert_clean()
