"""The prompts that end in one step share one pass over the head, and keep their own answers."""

from splitflash.messages import Constraints, SamplingOptions
from tests.support.rig import Rig, random_prompt

ONE_WORKER = {"prefill.replicas": 0, "speculative.model": "none"}


def test_64_prompts_that_end_together_make_one_pass_over_the_head(tiny):
    room = {
        "scheduler.max_running": 64,
        "scheduler.max_batch_tokens": 512,
        "kv_cache.max_tokens": 4096,
    }
    rig = Rig({"model": tiny.settings["model"]} | ONE_WORKER | room, checked=False)
    model = rig.decode.engine.runner.model
    compute_logits = model.logits
    rows_of_passes = []

    def counting_logits(hidden_states):
        rows_of_passes.append(len(hidden_states))
        return compute_logits(hidden_states)

    model.logits = counting_logits
    prompts = [random_prompt(3 + seed % 4, seed) for seed in range(64)]
    results = rig.finish(*[rig.submit(prompt, 1) for prompt in prompts])
    assert rows_of_passes == [64]
    assert [result.tokens for result in results] == [tiny.ref(prompt, 1) for prompt in prompts]


def test_more_choices_than_slots_get_the_answers_that_they_would_get_alone(tiny):
    settings = tiny.settings | {"prefill.replicas": 0, "scheduler.max_running": 4}
    fields = {"constraints": Constraints(presence_penalty=2), "logprobs": 1}

    def sampling(seed):
        return SamplingOptions(temperature=1, seed=seed, coupled=True)

    rig = Rig(settings)
    for index in range(3):
        siblings = {f"{index}-{seed}": seed for seed in range(1, 2 + index)}
        rig.submit(random_prompt(3, index), 5, sampling=sampling(0), siblings=siblings, **fields)
    for result in rig.finish(*rig.results.values()):
        job = result.job
        alone = rig.generate(job.prompt_token_ids, 5, sampling=job.sampling, **fields)
        assert result.tokens == alone.tokens
        assert result.outputs[0].logprobs == alone.outputs[0].logprobs
