"""The parts that check one model after another: `smoke`, `targets`, `drafters` and `quantized`."""

from dataclasses import replace

from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.bench.gpu.comparison import (
    MAX_VOCAB_SIZE,
    NUM_PROMPT_IDS,
    check_against_plain,
    compare_runs,
    comparison_jobs,
    comparison_spec,
    run_fast_and_plain,
    run_jobs,
    with_few_layers,
)
from splitflash.bench.gpu.families import FamilyShape
from splitflash.bench.gpu.oracle import compare_with_reference
from splitflash.bench.gpu.random_model import ModelShape, Storage

_MAX_EXPERTS = 16
_EXPERT_MODEL = "Qwen3-30B-A3B"
_SMOKE_PROMPT_LEN = 40
_SMOKE_NUM_OUTPUTS = 8


def serves_at_all(setup: CheckSetup) -> str:
    """Answer three requests with every fast path, and compile no more than that takes.

    It has the widths of the `speed` part, so that part finds these kernels compiled.
    """
    sizes = replace(
        setup.step_sizes,
        num_layers=2,
        num_draft_layers=1,
        prompt_len=min(setup.step_sizes.prompt_len, _SMOKE_PROMPT_LEN),
        num_outputs=min(setup.step_sizes.num_outputs, _SMOKE_NUM_OUTPUTS),
        warms_up=False,
    )
    setup = with_few_layers(replace(setup, step_sizes=sizes))
    jobs = comparison_jobs(sizes.prompt_len)
    spec = comparison_spec(setup, jobs)
    run = run_jobs(setup, setup.load_weights(spec), spec, jobs)
    summary = compare_with_reference(setup, run)
    return f"{len(jobs)} requests were answered with drafts, graphs and overlap, and {summary}"


def target_against_plain(setup: CheckSetup, shape: FamilyShape) -> str:
    """Check a few layers of a family, in an engine with overlap and every fast path.

    The first layer's window is short enough to slide. Its output shows in the next one's KV.
    """
    return check_against_plain(replace(setup, shape=_cut_down(setup, shape)))


def drafter_against_plain(setup: CheckSetup, method: str | None) -> str:
    """Check a family of drafters, or an engine without one."""
    setup = with_few_layers(setup)
    # DFlash2 drafts only among its few best tokens. In a large vocabulary, a random target would
    # accept none of them.
    max_vocab_size = NUM_PROMPT_IDS if method == "dflash2" else MAX_VOCAB_SIZE
    vocab_size = min(setup.shape.vocab_size, max_vocab_size)
    return _against_both(setup, replace(setup.shape, vocab_size=vocab_size, drafter=method))


def dense_against_reference(setup: CheckSetup, storage: Storage) -> str:
    vocab_size = min(setup.shape.vocab_size, MAX_VOCAB_SIZE)
    shape = replace(
        setup.shape, vocab_size=vocab_size, num_layers=2, num_draft_layers=1, storage=storage
    )
    return _against_both(setup, shape)


def experts_against_reference(setup: CheckSetup, storage: Storage) -> str:
    shape = replace(setup.family_shapes[_EXPERT_MODEL], storage=storage)
    return _against_both(setup, _cut_down(setup, shape))


def _against_both(setup: CheckSetup, shape: ModelShape) -> str:
    """Compare an engine that has every fast path with a plain one, and with the reference."""
    setup = replace(setup, shape=shape)
    jobs = comparison_jobs(setup.step_sizes.prompt_len)
    fast, plain = run_fast_and_plain(setup, comparison_spec(setup, jobs), jobs)
    return f"{compare_runs(fast, plain)}, and {compare_with_reference(setup, fast)}"


def _cut_down(setup: CheckSetup, shape: FamilyShape) -> ModelShape:
    shape = replace(
        shape,
        vocab_size=min(shape.vocab_size, MAX_VOCAB_SIZE),
        num_experts=min(shape.num_experts, _MAX_EXPERTS),
        sliding_window=setup.step_sizes.sliding_window,
    )
    return shape.with_drafter(setup.shape.draft_block_size)
