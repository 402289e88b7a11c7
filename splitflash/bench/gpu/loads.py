"""The `loads` part: the batches that take paths of their own through a step."""

import re
from collections.abc import Iterator
from dataclasses import replace

from msgspec.structs import replace as replace_fields
from torch import Tensor

from splitflash.bench.gpu.check_setup import PAGE_SIZE, CheckError, CheckSetup
from splitflash.bench.gpu.comparison import (
    MAX_TOKENS,
    SAMPLINGS,
    Run,
    compare_runs,
    comparison_jobs,
    comparison_spec,
    make_prompt,
    run_fast_and_plain,
    run_jobs,
    with_few_layers,
)
from splitflash.bench.gpu.ops import scattered_batch
from splitflash.bench.gpu.oracle import compare_with_reference
from splitflash.bench.gpu.saved_model import byte_tokenizer_json
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.kernels.interface import AttentionOptions, Kernels
from splitflash.messages import Constraints, Job

_BIASED_TOKEN_ID = 5
_STOP_TOKEN_ID = 6
_NUM_BYTES = 256
_SHORT_PROMPT_LEN = 16
_LETTERS = "[a-p]"  # the grammar allows these, each followed by a digit


def uneven_attention(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Attend over one long context among short ones, for plain decodes and for draft blocks.

    Each sequence is a result of its own, since a long context averages to far smaller values.
    """
    shape = setup.shape
    sizes = setup.step_sizes
    for query_len in (1, shape.draft_block_size):
        context_lens = [37 * seq for seq in range(sizes.num_short_prompts)]
        context_lens.insert(1, sizes.long_prompt_len)
        sequences = [(query_len, context_len + query_len) for context_len in context_lens]
        metadata = scattered_batch(sequences, PAGE_SIZE, setup.device)
        num_pages = metadata.block_table.numel()
        cache = setup.random(num_pages, shape.num_kv_heads, 1, 2, PAGE_SIZE, shape.head_dim)
        queries = setup.random(len(metadata.positions), shape.num_heads, shape.head_dim)
        outputs = kernels.attention(queries, cache, 0, metadata, AttentionOptions())
        yield from outputs.split(query_len)


def uneven_lengths(setup: CheckSetup) -> str:
    """Decode one long context among short ones, so that attention splits only that one."""
    sizes = setup.step_sizes
    setup = replace(setup, shape=replace(setup.shape, num_layers=2, num_draft_layers=1))
    prompt_lens = [sizes.long_prompt_len, *range(2, 2 + sizes.num_short_prompts)]
    jobs = [
        Job(str(index), make_prompt(index, length), MAX_TOKENS, SAMPLINGS[index % len(SAMPLINGS)])
        for index, length in enumerate(prompt_lens)
    ]
    spec = comparison_spec(setup, jobs, max_batch_tokens=sizes.long_prompt_len // 4)
    run = run_jobs(setup, setup.load_weights(spec), spec, jobs)
    if not any(len(plan.decodes) >= len(jobs) for plan in run.plans):
        raise CheckError("the requests never decoded together, so this shows nothing")
    summary = compare_with_reference(setup, run)
    return f"a prompt of {prompt_lens[0]} tokens among {len(jobs) - 1} short ones, and {summary}"


def prompts_that_end_together(setup: CheckSetup) -> str:
    """Check that each of many prompts gets its own first token from their one pass."""
    sizes = replace(setup.step_sizes, num_outputs=1)
    setup = with_few_layers(replace(setup, step_sizes=sizes))
    jobs = [
        Job(str(index), make_prompt(index, 1 + index % 7), MAX_TOKENS, logprobs=1)
        for index in range(sizes.num_prompts_together)
    ]
    spec = comparison_spec(
        setup, jobs, max_batch_tokens=len(jobs) * setup.shape.draft_block_size * 2
    )
    run = run_jobs(setup, setup.load_weights(spec), spec, jobs)
    if len(run.plans[0].chunks) != len(jobs):
        raise CheckError("the prompts did not end in one step, so this shows nothing")
    return f"{len(jobs)} prompts in one step, and {compare_with_reference(setup, run)}"


def short_prompts(setup: CheckSetup) -> str:
    """Check prompts whose pass is padded, and replayed as a graph."""
    sizes = replace(setup.step_sizes, warms_up=True)  # only the warm-up captures such graphs
    setup = with_few_layers(replace(setup, step_sizes=sizes))
    prompt_len = min(sizes.prompt_len, _SHORT_PROMPT_LEN)
    jobs = comparison_jobs(prompt_len)
    spec = comparison_spec(setup, jobs, max_batch_tokens=4 * prompt_len)
    fast, plain = run_fast_and_plain(setup, spec, jobs)
    if not fast.plans[0].pass_shape:
        raise CheckError("no graph has room for the prompts, so this shows nothing")
    return f"{compare_runs(fast, plain)}, and {compare_with_reference(setup, fast)}"


def penalized_batch(setup: CheckSetup) -> str:
    """Check that penalties, bias, `min_tokens` and logprobs hold in a graph, with no host wait."""
    setup = with_few_layers(setup)
    coupled, rejected, greedy = comparison_jobs(setup.step_sizes.prompt_len)
    penalties = Constraints(repetition_penalty=1.1, frequency_penalty=0.1)
    jobs = [
        replace_fields(coupled, constraints=penalties, logprobs=5),
        # It would stop at once, if `min_tokens` did not outweigh its bias.
        replace_fields(
            rejected,
            constraints=Constraints(logit_bias={_STOP_TOKEN_ID: 100}, min_tokens=MAX_TOKENS),
            stop_token_ids=frozenset({_STOP_TOKEN_ID}),
        ),
        # Its bias wins once. From then on the penalty forbids each token that it has had.
        replace_fields(
            greedy,
            constraints=Constraints(logit_bias={_BIASED_TOKEN_ID: 50}, presence_penalty=100),
            logprobs=0,
        ),
    ]
    fast, plain = run_fast_and_plain(setup, comparison_spec(setup, jobs), jobs)

    _, held_back, never_repeats = (fast.answer(job) for job in jobs)
    if _STOP_TOKEN_ID in held_back:
        raise CheckError("an answer stops before its min_tokens")
    if never_repeats[0] != _BIASED_TOKEN_ID:
        raise CheckError("an answer ignores its bias")
    if len(set(never_repeats)) < len(never_repeats):
        raise CheckError("an answer ignores its presence penalty")
    _check_decodes_were_replayed(fast)
    return f"{compare_runs(fast, plain)}, and {compare_with_reference(setup, fast)}"


def grammar(setup: CheckSetup) -> str:
    """Check that a grammar's masks reach a graph, beside requests that have none."""
    # A request sits out the steps for which its mask is late, so any batch size may need a graph.
    sizes = replace(setup.step_sizes, warms_up=True)
    shape = replace(setup.shape, vocab_size=_NUM_BYTES)
    setup = with_few_layers(replace(setup, shape=shape, step_sizes=sizes))
    vocabulary = Vocabulary(byte_tokenizer_json(), size=_NUM_BYTES, eos_token_ids=(0,))
    constraints = Constraints(grammar=f"start: /({_LETTERS}[0-9]){{{MAX_TOKENS}}}/")
    # Its prompt ends last, so all of its decodes are in steps that a graph can serve.
    *others, last = comparison_jobs(setup.step_sizes.prompt_len)
    jobs = [*others, replace_fields(last, constraints=constraints, sampling=SAMPLINGS[0])]
    spec = comparison_spec(setup, jobs)
    run = run_jobs(setup, setup.load_weights(spec), spec, jobs, vocabulary)

    text = bytes(run.answer(last)).decode("latin-1")
    if not re.fullmatch(f"({_LETTERS}[0-9])+{_LETTERS}?", text):
        raise CheckError(f"the answer {text!r} does not follow its grammar")
    _check_decodes_were_replayed(run)
    return f"{len(text)} tokens follow their grammar"


def _check_decodes_were_replayed(run: Run) -> None:
    num_mixed_steps = sum(bool(plan.chunks and plan.decodes) for plan in run.plans)
    if run.num_eager_steps > num_mixed_steps:
        raise CheckError(f"{run.num_eager_steps - num_mixed_steps} decode steps ran eagerly")
