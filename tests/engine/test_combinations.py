"""Every combination of features equals a plain solo run, or is refused by name."""

import functools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from splitflash.engine.cache.spec import pages_for
from splitflash.engine.draft_length.base import FixedPolicy
from splitflash.engine.plan import DraftLength
from splitflash.errors import SetupError
from splitflash.messages import Fetch, Offer
from tests.conftest import greedy_reference
from tests.support import model_variants
from tests.support.checkpoints import DELTA_NET, save_target, sliding_copy
from tests.support.families import ALL_FAMILIES, FAMILIES
from tests.support.lookups import script_lookups
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy, on_each_plan

NUM_DRAWS = 48  # for each drafter family
MAX_TOKENS = 28
MAX_RUNNING = 7
K = 3
TARGET_WINDOW = model_variants.WINDOW
# The prompts share prefixes that end on, before and after the edges of pages.
PROMPTS = [
    random_prompt(330)[:num_shared] + random_prompt(num_own, seed=num_shared)
    for num_shared, num_own in [
        *[(0, 1), (0, 15), (16, 0), (32, 1), (48, 0), (50, 13), (64, 0), (64, 30)],
        *[(100, 27), (130, 3), (256, 0), (270, 9)],
    ]
]


@dataclass
class Combination:
    family: str
    # This says which of a Llama's layers slide: "none", "some" or "all".
    # Or the target is a "hybrid", or one of `model_variants`.
    target: str
    adaptive: bool
    lookups: bool  # only with `adaptive`, whose drafts can be compared at any anchor
    disaggregated: bool
    layout: str
    draft_kv: str
    generation_only: bool
    page_size: int
    prefill_page_size: int
    draft_page_size: int | None
    chunk: int
    batch_tokens: int
    window: int | None
    overlap: bool
    padding: bool
    requests_in_pool: float
    reuse: bool
    max_states: int | None = None

    @classmethod
    def at_random(cls, rng, family):
        page_size = rng.choice([16, 16, 16, 32, 32, 48, 64, 128, 256])
        adaptive = rng.random() < 0.5
        return cls(
            family=family,
            disaggregated=rng.random() < 0.75,
            layout=rng.choice(["auto", "paired", "unpaired", "dense"]),
            draft_kv=rng.choice(["auto", "auto", "full", "window", "off"]),
            generation_only=rng.random() < 0.15,
            page_size=page_size,
            prefill_page_size=page_size if rng.random() < 0.96 else 80,
            draft_page_size=rng.choice([None, None, None, None, 16, 64]),
            chunk=rng.choice([7, 16, 33, 512]),
            batch_tokens=rng.choice([9, 40, 512]),
            window=rng.choice([None, None, 5, 17, 40]),
            overlap=rng.random() < 0.5,
            padding=rng.random() < 0.5,
            requests_in_pool=rng.choice([1, 1, 1.3, 2.5, 12]),
            reuse=rng.random() < 0.6,
            adaptive=adaptive,
            lookups=adaptive and rng.random() < 0.6,
            # MTP comes with a target of its own, which has no sliding layers.
            target="none" if family == "mtp" else rng.choice(["none", "none", "some", "all"]),
        )

    def settings(self, longest_prompt):
        num_tokens = int(self.requests_in_pool * (longest_prompt + MAX_TOKENS + 8))
        settings = {
            "prefill.replicas": int(self.disaggregated),
            "speculative.adaptive": self.adaptive,
            "speculative.lookup": self.lookups,
            "speculative.kv_layout": self.layout,
            "speculative.page_size": self.draft_page_size,
            "speculative.window": self.window,
            "transfer.draft_kv": self.draft_kv,
            "kv_cache.page_size": self.page_size,
            "prefill.kv_cache.page_size": self.prefill_page_size,
            "kv_cache.max_tokens": pages_for(num_tokens, self.page_size) * self.page_size,
            "kv_cache.max_states": self.max_states,
            "kv_cache.prefix_reuse": self.reuse,
            "scheduler.prefill_chunk": self.chunk,
            "scheduler.max_batch_tokens": self.batch_tokens,
            "scheduler.overlap": self.overlap,
            "scheduler.pad_batches": self.padding,
            "scheduler.max_running": MAX_RUNNING,
        }
        if self.generation_only:
            settings["prefill.speculative.model"] = "none"
        return settings

    def refusal_rules(self):
        """Say whether each refusal applies, by the manual's rules and not by the code's."""
        sent = self.draft_kv if self.disaggregated else None
        is_dense = self.layout == "dense"
        is_paired = self.layout == "paired"
        has_other_size = self.draft_page_size not in (None, self.page_size)
        return {
            "disagree on kv_cache.page_size": sent and self.prefill_page_size != self.page_size,
            "dense clashes with transfer.draft_kv": is_dense and sent in ("full", "window"),
            "paired clashes with transfer.draft_kv=window": is_paired and sent == "window",
            "paired clashes with speculative.page_size": is_paired and has_other_size,
            "speculative.window clashes": self.family == "draft_model" and self.window,
            "window needs a window": sent == "window" and self.window is None,
        }

    @property
    def draft_kv_travels(self):
        stays = self.draft_kv == "off" or self.layout == "dense" or self.generation_only
        return self.disaggregated and not stays


class SoloRun:
    """Runs one request alone, in the simplest deployment that shows its drafter the same context.

    An adaptive run has other steps, but an anchor's first draft logits do not depend on the steps
    that led there. So it is compared with a solo run that has an anchor at every position.
    """

    def __init__(self, settings, prompt):
        self._settings = settings
        self._prompt = prompt
        rig = Rig(settings)
        spy = DraftSpy(rig)
        self.result = rig.generate(prompt, MAX_TOKENS)
        self.logits = torch.cat(spy.of(self.result))

    @functools.cached_property
    def logits_by_anchor(self):
        """Map each anchor's position to the logits of its first draft, under `adaptive`."""
        rig = Rig(self._settings | {"speculative.adaptive": True, "speculative.lookup": False})
        # The drafter runs at every position, and none of its drafts reaches this threshold.
        rig.decode.engine.draft_length_policy = OneTokenAtATime()
        spy = DraftSpy(rig, always_unsure=True)
        result = rig.generate(self._prompt, MAX_TOKENS)
        assert set(result.trace) == {1}
        return {position: logits[0] for (_, position), logits in spy.logits.items()}


class OneTokenAtATime(FixedPolicy):
    def __init__(self):
        self._length = DraftLength(K, verify_threshold=0.5)


@pytest.fixture(scope="module")
def models(tiny, glm, settings_for, tmp_path_factory):
    """Give the settings for a drafter family and a target, and transformers' greedy answers."""
    folder = tmp_path_factory.mktemp("sliding")
    targets = {"none": tiny} | {
        which: sliding_copy(tiny.target, folder / which, TARGET_WINDOW, layer_ids)
        for which, layer_ids in (("some", [0, 2]), ("all", [0, 1, 2]))
    }

    # It has as many layers as `tiny`, so that the same drafters load for it.
    layer_types = ["linear_attention", "full_attention", "linear_attention"]
    shape = DELTA_NET | {"num_hidden_layers": 3, "layer_types": layer_types}
    hybrid = save_target(folder / "hybrid", "qwen3_5_text", **shape)
    targets["hybrid"] = SimpleNamespace(model=str(folder / "hybrid"), ref=greedy_reference(hybrid))

    def lookup(family, target):
        if target not in targets:
            reference = greedy_reference(model_variants.save(folder / target, target))
            targets[target] = SimpleNamespace(model=str(folder / target), ref=reference)
        served = glm if family == "mtp" else targets[target]
        return settings_for(family) | {"model": served.model}, served.ref

    return lookup


@pytest.fixture(scope="module")
def solo(models):
    @functools.cache
    def run(family, target, window, prompt, has_prompt_draft_kv):
        settings, reference = models(family, target)
        settings |= {"speculative.window": window}
        settings |= {"prefill.replicas": 0} if has_prompt_draft_kv else {"transfer.draft_kv": "off"}
        solo_run = SoloRun(settings, prompt)
        assert solo_run.result.tokens == reference(prompt, MAX_TOKENS)
        return solo_run

    return run


def watch_plans(rig, combination, rng, seen):
    slots = rig.decode.engine.runner.slots

    def check(plan):
        assert slots.num_computed_tokens[slots.padding_slot] == 0
        if combination.padding and not plan.has_lookups:
            assert len(plan.decodes) + plan.num_padding in (0, 1, 2, 4, MAX_RUNNING)
        else:
            assert plan.num_padding == 0
        seen["padded steps"] += plan.num_padding > 0
        seen["lookups beside drafts"] += plan.has_lookups and not all(
            item.lookup_token_ids for item in plan.decodes
        )

    on_each_plan(rig.decode, check)
    # The real policy runs, on step times from the seed, so that a failure can be repeated.
    policy = rig.decode.engine.draft_length_policy
    record = policy.record

    def record_seeded_time(length, output, seconds):
        drafter_s = 0.05 * output.draft_stats.num_passes
        stats = replace(output.draft_stats, seconds=drafter_s, later_passes_s=drafter_s - 0.05)
        step_s = drafter_s + rng.uniform(1, 1.2) + 0.1 * output.decodes[0].num_draft_tokens
        record(length, replace(output, draft_stats=stats), seconds and step_s)

    policy.record = record_seeded_time


def expected_pages(combination, cache, group, result, fetch):
    """Return the indices of a group's pages that have to travel, by the manual's rules."""
    if cache.pool_of[group.name].holds_states:
        return range(1)
    length = len(result.job.prompt_token_ids)
    page_size = cache.pool_of[group.name].page_size
    end = pages_for(length, page_size)
    if group.for_drafter and not combination.draft_kv_travels:
        return range(0)
    if group.for_drafter and cache.draft_layout != "paired":
        start = result.prefill_stats.cached_tokens
        if combination.window and combination.draft_kv != "full":
            # EAGLE-3 and MTP make a token's KV from the hidden state of the token before.
            lookback = int(combination.family in ("eagle3", "mtp"))
            start = max(0, length - combination.window + 1 - lookback)
        return range(start // page_size, end)
    first = 0
    if group.window and not group.for_drafter:
        first = max(0, length - TARGET_WINDOW + 1) // page_size
    if combination.reuse:  # decode may have had some of them
        first = max(first, fetch.first_missing_pages[group.name])
    return range(first, end)


def check_pages_sent(rig, combination, result):
    """Check that exactly the pages that decode lacks were sent: none twice, none past the end."""
    handoff = [m for m in rig.sent if isinstance(m, Fetch | Offer)]
    fetch, *offers = (m for m in handoff if m.lease.job_id == result.job.id)
    offered = defaultdict(list)
    for run in (run for offer in offers for run in offer.runs):
        offered[run.group] += range(run.first_index, run.first_index + len(run.page_ids))

    cache = rig.decode.engine.spec.cache
    num_bytes = Counter()
    for group in cache.groups.values():
        expected = expected_pages(combination, cache, group, result, fetch)
        assert offered[group.name] == list(expected), group.name
        page_bytes = rig.decode.engine.runner.caches[group.name][0].nbytes
        num_bytes[group.for_drafter] += len(expected) * page_bytes
    assert result.prefill_stats.target_bytes == num_bytes[False]
    assert result.prefill_stats.draft_bytes == num_bytes[True]


def check_drafts(combination, result, spy, solo_run, seen):
    if not combination.adaptive:
        assert result.trace == solo_run.result.trace
        assert torch.equal(torch.cat(spy.of(result)), solo_run.logits)
        seen.update(f"accepted {count}" for count in result.trace)
        return
    seen.update(f"adaptive, {output.num_draft_tokens} drafts" for output in result.outputs[1:])
    seen["more lookups accepted than K"] += max(result.trace) > K + 1
    for (job_id, position), logits in spy.logits.items():
        # With overlap, a step may have started past the answer's end.
        if job_id == result.job.id and position in solo_run.logits_by_anchor:
            assert torch.equal(logits[0], solo_run.logits_by_anchor[position])
            seen["adaptive draft logits"] += 1


def check_combination(seed, family, models, solo, seen, target=None):
    rng = random.Random(seed)
    combination = Combination.at_random(rng, family)
    if target:
        combination = replace(combination, target=target)
    if target == "hybrid":
        combination = replace(combination, max_states=rng.choice([2, 3, 5, 20]))
    prompts = rng.choices(PROMPTS if combination.page_size > 64 else PROMPTS[:-2], k=6)
    settings, reference = models(family, combination.target)
    settings |= combination.settings(max(map(len, prompts)))
    print(seed, combination)
    refusals = [message for message, applies in combination.refusal_rules().items() if applies]
    if refusals:
        with pytest.raises(SetupError, match="|".join(refusals)) as refused:
            Rig(settings)
        seen.update(message for message in refusals if message in str(refused.value))
        return

    rig = Rig(settings, seed=seed)
    spy = DraftSpy(rig)
    if combination.lookups:
        script_lookups(rig, lambda job: reference(job.prompt_token_ids, MAX_TOKENS), seed)
    watch_plans(rig, combination, random.Random(seed), seen)
    is_local = {}  # by job id
    for prompt in prompts:
        # Decode also computes some prompts itself, over pages that hand-offs have left cached.
        local = not combination.disaggregated or rng.random() < 0.25
        is_local[rig.submit(prompt, MAX_TOKENS, local=local).job.id] = local
        for _ in range(rng.choice([0, 0, 2, 10, 60])):
            rig.tick()
    rig.finish(*rig.results.values())
    # The longest prompt comes again, and goes both ways over whatever is still cached of it.
    for local in (False, True) if combination.disaggregated else (True,):
        is_local[rig.generate(max(prompts, key=len), MAX_TOKENS, local=local).job.id] = local
    rig.assert_clean()

    layout = rig.decode.engine.spec.cache.draft_layout
    for job_id, local in is_local.items():
        result = rig.results[job_id]
        prompt = tuple(result.job.prompt_token_ids)
        has_prompt_draft_kv = local or combination.draft_kv_travels
        solo_run = solo(family, combination.target, combination.window, prompt, has_prompt_draft_kv)
        assert result.tokens == solo_run.result.tokens
        check_drafts(combination, result, spy, solo_run, seen)
        assert result.prefill_stats.route == ("local" if local else "disaggregated")
        if not local:
            check_pages_sent(rig, combination, result)
        if result.prefill_stats.cached_tokens:
            seen.update([f"reuse, {layout}", f"reuse, {combination.target} slide"])
    if rig.decode.status().preemptions:
        seen.update(["preemption", f"preemption, {layout}"])
        seen[f"preemption, {combination.target} slide"] += 1


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "num_draws", [NUM_DRAWS, pytest.param(10 * NUM_DRAWS, marks=pytest.mark.slow)]
)
def test_every_combination_is_exact_or_refused(models, solo, num_draws):
    seen = {family: Counter() for family in ALL_FAMILIES}
    for seed, family in enumerate(ALL_FAMILIES * num_draws):
        check_combination(seed, family, models, solo, seen[family])

    # The draws have to reach the cases that this test is for.
    for_each_family = {f"accepted {count}" for count in range(1, K + 2)}
    for_each_family |= {"padded steps", "reuse, paired", "preemption", "adaptive draft logits"}
    for_each_family |= {"lookups beside drafts", "more lookups accepted than K"}
    for family, events in seen.items():
        assert not for_each_family - set(+events), family
    for_any_family = set(Combination.at_random(random.Random(0), "dflash").refusal_rules())
    for_any_family |= {f"adaptive, {count} drafts" for count in range(K + 1)}
    for event in ("reuse", "preemption"):
        for_any_family |= {f"{event}, {layout}" for layout in ("paired", "unpaired", "dense")}
        for_any_family |= {f"{event}, {which} slide" for which in ("some", "all")}
    assert not for_any_family - set(sum(seen.values(), Counter()))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "num_draws", [NUM_DRAWS // 3, pytest.param(3 * NUM_DRAWS, marks=pytest.mark.slow)]
)
def test_every_combination_is_exact_with_recurrent_state(models, solo, num_draws):
    seen = Counter()
    for seed, family in enumerate(FAMILIES * num_draws):
        check_combination(seed, family, models, solo, seen, target="hybrid")
    wanted = {"padded steps", "reuse, paired", "preemption", "more lookups accepted than K"}
    assert not wanted - set(+seen)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("num_draws", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("variant", model_variants.VARIANTS)
def test_every_combination_is_exact_with_each_model_variant(models, solo, variant, num_draws):
    seen = Counter()
    for draw, family in enumerate(FAMILIES * num_draws):
        check_combination(f"{variant}-{draw}", family, models, solo, seen, target=variant)
    assert seen[f"reuse, {variant} slide"] or seen[f"preemption, {variant} slide"]
