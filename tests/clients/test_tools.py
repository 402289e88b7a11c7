"""Benchmarks and evaluations that people run against vLLM and SGLang, unchanged."""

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


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_guidellm(server, tool, tmp_path):
    tool(
        *("guidellm", "run", "--disable-progress"),
        f"--backend=kind=openai_http,target={server.url}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=8",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=12",
        "--output=kind=json,path=report.json",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    print(metrics["request_totals"])
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (8, 0)
    lengths = metrics["output_token_count"]["successful"]
    assert lengths["min"] == lengths["max"] == 12
    assert metrics["time_to_first_token_ms"]["successful"]["min"] > 0
    server.assert_clean()


def test_lm_eval_equals_its_own_hf_back_end(server, tool, tmp_path):
    records = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    write_lines(tmp_path / "quiz.jsonl", records)
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    tasks = {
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
    for name, task in tasks.items():  # JSON is YAML
        write_lines(tmp_path / "tasks" / f"{name}.yaml", [{"task": name} | shared | task])

    def evaluate(back_end, settings):
        tool(
            *("lm-eval", "run", f"--model={back_end}", f"--model_args={settings}", "--device=cpu"),
            *("--tasks=choose,write", "--include_path=tasks", "--batch_size=4", "--log_samples"),
            f"--output_path={back_end}",
        )
        for name in tasks:
            (samples,) = (tmp_path / back_end).rglob(f"samples_{name}_*.jsonl")
            lines = samples.read_bytes().splitlines()
            yield [answer for line in lines for answer in json.loads(line)["filtered_resps"]]

    url = f"{server.url}/v1/completions"
    scores, texts = evaluate("local-completions", f"model={server.model},base_url={url}")
    hf_scores, hf_texts = evaluate("hf", f"pretrained={server.model},dtype=float32")
    gaps = [abs(float(a) - float(b)) for (a, _), (b, _) in zip(scores, hf_scores, strict=True)]
    print(f"{len(gaps)} log-likelihoods, at most {max(gaps):.1e} apart")
    assert len(gaps) == 12
    assert max(gaps) < 1e-3
    assert [greedy for _, greedy in scores] == [greedy for _, greedy in hf_scores]
    assert texts == hf_texts
    assert "Paris" in texts[0]
    server.assert_clean()


def test_dflash_benchmark(server, tool, tmp_path):
    # `datasets` prefers a folder to the hub's data set of the same name.
    folder = tmp_path / "HuggingFaceH4" / "MATH-500"
    write_lines(folder / "test.jsonl", [{"problem": f"What is {n} + 7?"} for n in range(6)])
    report = tool(
        *("dflash", "benchmark", "openai", f"--base-url={server.url}", f"--model={server.model}"),
        *("--dataset=math500", "--num-prompts=4", "--concurrency=2", "--max-new-tokens=24"),
    )
    print(report)
    figures = {name: float(n) for name, n in re.findall(r"(?m)^(.+): +([\d.]+)$", report)}
    assert figures["Accept length"] > 1
    assert 0 < figures["Spec verify ct"] < figures["Output tokens"] <= 4 * 24
    server.assert_clean()
