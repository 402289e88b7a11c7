"""A grammar costs only its own request: it is compiled once, and followed off the step thread."""

import gc
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitflash.engine.sampling import grammar, grammar_threads
from splitflash.messages import Constraints, SamplingOptions
from tests.support.checkpoints import EOS
from tests.support.rig import InlineExecutor, ManualExecutor, Rig, random_prompt

PROMPT = random_prompt(21)
PATTERN = r"id: [0-9]{3}, name: [a-z]{5,20}, (yes|no)"
FIELDS = {
    "constraints": Constraints(grammar=f"start: /{PATTERN}/"),
    "stop_token_ids": frozenset([EOS]),
}
AGGREGATED = {"prefill.replicas": 0}


@pytest.fixture
def rig(tiny):
    return Rig(tiny.settings | AGGREGATED, grammars=True)


@pytest.fixture
def compilations(monkeypatch):
    """Lists the thread of each compilation."""
    threads = []
    matcher_class = grammar.LLMatcher

    def compile_grammar(*args, **kwargs):
        threads.append(threading.current_thread())
        return matcher_class(*args, **kwargs)

    monkeypatch.setattr(grammar, "LLMatcher", compile_grammar)
    return threads


def let_masks_cost(rig, seconds_of):
    """Make each mask seem to take `seconds_of(its number)` of processor time."""
    now = 0.0
    num_readings = 0

    def clock():
        nonlocal now, num_readings
        num_readings += 1
        now += seconds_of(num_readings // 2)
        return now

    rig.decode.scheduler.grammars.processor_clock = clock


@pytest.mark.parametrize("settings", [AGGREGATED, {"scheduler.max_running": 5}])
def test_a_grammar_is_compiled_once_on_a_worker_for_all_choices_and_prompts(
    tiny, compilations, settings
):
    rig = Rig(tiny.settings | settings, grammars=True, checked=False)
    for index in range(2):
        siblings = {f"sibling-{index}-{seed}": seed for seed in range(1, 8)}
        rig.submit(PROMPT, 50, sampling=SamplingOptions(1.0), siblings=siblings, **FIELDS)
    results = rig.finish(*rig.results.values())
    texts = {rig.models.tokenizer.decode(result.tokens) for result in results}
    assert len(texts) == 8
    assert all(re.fullmatch(PATTERN, text) for text in texts)
    assert len(compilations) == len(rig.workers)


def test_no_grammar_work_is_done_on_the_thread_of_the_steps(rig, compilations, monkeypatch):
    threads = set()
    compute_mask = grammar.Grammar.compute_mask

    def watched(self):
        threads.add(threading.current_thread())
        return compute_mask(self)

    monkeypatch.setattr(grammar.Grammar, "compute_mask", watched)
    executor = ThreadPoolExecutor(1)
    rig.decode.scheduler.grammars.new_executor = lambda: executor
    result = rig.submit(PROMPT, 50, **FIELDS)
    rig.tick()
    executor.submit(int).result()  # the rig would spin through its ticks during the compilation
    rig.finish(result)
    assert re.fullmatch(PATTERN, rig.models.tokenizer.decode(result.tokens))
    assert threads == set(compilations)
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("num_ready_outputs", [0, 2])
def test_a_request_whose_mask_is_late_sits_out_while_others_go_on(tiny, rig, num_ready_outputs):
    expected = rig.generate(PROMPT, 50, **FIELDS).tokens
    rig.assert_clean()
    rig.tick()
    executor = InlineExecutor()
    rig.decode.scheduler.grammars.new_executor = lambda: executor
    late = rig.submit(PROMPT, 50, **FIELDS)
    rig.until(lambda: len(late.outputs) >= num_ready_outputs)

    executor.submit = lambda *work: ManualExecutor.submit(executor, *work)
    bystander = rig.generate(random_prompt(9), 30)
    assert bystander.tokens == tiny.ref(random_prompt(9), 30)
    assert len(late.outputs) <= num_ready_outputs + 1

    del executor.submit
    while executor.queue:
        executor.run_one()
    assert rig.finish(late)[0].tokens == expected
    rig.assert_clean()


@pytest.mark.parametrize(
    "sampling", [SamplingOptions(), SamplingOptions(1.0, seed=3, coupled=True)]
)
@pytest.mark.parametrize("position", [1, 2, 3])
def test_a_step_yields_no_token_for_which_it_lacks_the_mask(rig, monkeypatch, sampling, position):
    expected = rig.generate(PROMPT, 50, sampling=sampling, **FIELDS)
    assert max(expected.trace) > position
    num_drafts = 0
    add_draft = grammar_threads.ChoiceGrammar.add_draft
    accept_tokens = grammar_threads.ChoiceGrammar.accept_tokens

    def start_over(self, token_ids):
        nonlocal num_drafts
        num_drafts = 0
        accept_tokens(self, token_ids)

    def never_answer_at_the_position(self, token_id):
        nonlocal num_drafts
        num_drafts += 1
        if num_drafts == position:
            return ManualExecutor().submit(int)
        return add_draft(self, token_id)

    monkeypatch.setattr(grammar_threads, "_WAIT_S", 0)
    monkeypatch.setattr(grammar_threads.ChoiceGrammar, "accept_tokens", start_over)
    monkeypatch.setattr(grammar_threads.ChoiceGrammar, "add_draft", never_answer_at_the_position)
    result = rig.generate(PROMPT, 50, sampling=sampling, **FIELDS)
    assert result.tokens == expected.tokens
    assert max(result.trace) == position


def test_a_slow_grammar_has_no_drafts_until_it_is_quick_again(rig):
    fields = FIELDS | {"constraints": Constraints(grammar='start: "' + "ab" * 50 + '"')}
    expected = rig.generate(PROMPT, 120, **fields)
    rig.assert_clean()
    rig.tick()
    let_masks_cost(rig, lambda number: 0.09 if number < 5 else 0)
    result = rig.generate(PROMPT, 120, **fields)
    assert result.tokens == expected.tokens
    assert set(result.trace[:20]) == {1}
    assert max(result.trace) == max(expected.trace) > 1


def test_a_grammar_that_stays_too_slow_ends_alone(tiny, rig):
    let_masks_cost(rig, lambda number: 0.7)
    slow = rig.submit(PROMPT, 50, **FIELDS)
    bystander = rig.submit(PROMPT, 30)
    rig.finish(slow, bystander)
    assert (slow.finish_reason, slow.outputs[-1].error) == ("error", "it is too slow to follow")
    assert len(slow.tokens) == 3
    assert bystander.tokens == tiny.ref(PROMPT, 30)
    rig.assert_clean()


def test_a_parser_limit_is_reported_in_our_words(rig):
    optional = " ".join(f'"{index},"?' for index in range(2100))
    result = rig.generate(PROMPT, 9, constraints=Constraints(grammar=f'start: "ab" {optional} "."'))
    assert result.finish_reason == "error"
    assert result.outputs[-1].error.startswith("it leaves too many ways open at once")


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_grammar_is_freed_with_its_last_request_and_needs_no_collection(rig, is_aborted):
    result = rig.submit(PROMPT, 50, **FIELDS)
    rig.until(lambda: result.outputs)
    choice = rig.decode.scheduler.running[0].grammar
    references = [weakref.ref(choice), weakref.ref(choice.thread.compiled)]
    del choice
    gc.disable()
    try:
        if is_aborted:
            rig.abort(result)
        rig.assert_clean()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert len(rig.decode.scheduler.grammars) == 0
