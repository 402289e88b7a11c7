"""Every combination of features equals a plain solo run, or is refused by name."""

import functools
import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from splitflash.engine.spec import pages_for
from splitflash.errors import SetupError
from splitflash.messages import Fetch, Offer
from tests.support.families import ALL_FAMILIES
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

DRAWS, COUNT = 48, 28
# Prompts share prefixes that end on, before and after the edges of pages.
PROMPTS = [
    random_prompt(330)[:shared] + random_prompt(own, seed=shared)
    for shared, own in [
        *[(0, 1), (0, 15), (16, 0), (32, 1), (48, 0), (50, 13), (64, 0), (64, 30)],
        *[(100, 27), (130, 3), (256, 0), (270, 9)],
    ]
]


@dataclass
class Draw:
    family: str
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

    @classmethod
    def at_random(cls, rng, family):
        page_size = rng.choice([16, 16, 16, 32, 32, 48, 64, 128, 256])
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
        )

    def settings(self, longest):
        tokens = int(self.requests_in_pool * (longest + COUNT + 8))
        return {
            "prefill.replicas": int(self.disaggregated),
            "speculative.kv_layout": self.layout,
            "transfer.draft_kv": self.draft_kv,
            "kv_cache.page_size": self.page_size,
            "prefill.kv_cache.page_size": self.prefill_page_size,
            "speculative.page_size": self.draft_page_size,
            "scheduler.prefill_chunk": self.chunk,
            "scheduler.max_batch_tokens": self.batch_tokens,
            "speculative.window": self.window,
            "scheduler.overlap": self.overlap,
            "scheduler.pad_batches": self.padding,
            "scheduler.max_running": 7,
            "kv_cache.max_tokens": pages_for(tokens, self.page_size) * self.page_size,
            "kv_cache.prefix_reuse": self.reuse,
        } | ({"prefill.speculative.model": "none"} if self.generation_only else {})

    def refusals(self):
        """The rules as the manual gives them, and not as the code does."""
        sent = self.draft_kv if self.disaggregated else None
        other_size = self.draft_page_size not in (None, self.page_size)
        rules = {
            "disagree on kv_cache.page_size": sent and self.prefill_page_size != self.page_size,
            "dense clashes with transfer.draft_kv": self.layout == "dense"
            and sent in ("full", "window"),
            "paired clashes with transfer.draft_kv=window": (self.layout, sent)
            == ("paired", "window"),
            "paired clashes with speculative.page_size": self.layout == "paired" and other_size,
            "speculative.window clashes": self.family == "draft_model" and self.window,
            "window needs a window": sent == "window" and self.window is None,
        }
        return [named for named, applies in rules.items() if applies]

    @property
    def draft_travels(self):
        kept = self.draft_kv == "off" or self.layout == "dense" or self.generation_only
        return self.disaggregated and not kept


@pytest.fixture(scope="module")
def solo(tiny, glm, settings_for):
    @functools.cache
    def run(family, prompt, window, has_prompt_draft):
        plain = {"prefill.replicas": 0} if has_prompt_draft else {"transfer.draft_kv": "off"}
        rig = Rig(settings_for(family) | plain | {"speculative.window": window})
        spy = DraftSpy(rig)
        result = rig.generate(prompt, COUNT)
        assert result.tokens == (glm if family == "mtp" else tiny).ref(prompt, COUNT)
        return result.tokens, result.trace, torch.cat(spy.of(result))

    return run


def watch_padding(rig, draw, seen):
    runner = rig.decode.engine.runner
    run = runner.run

    def checked(plan):
        result = run(plan)
        assert runner.slots.lengths[runner.slots.padding] == 0
        buckets = (0, 1, 2, 4, 7)
        assert len(plan.blocks) + plan.padding in buckets if draw.padding else not plan.padding
        seen["padded steps"] += plan.padding > 0
        return result

    runner.run = checked


def check_pages_sent(rig, draw, result):
    """Exactly the prompt's pages that decode lacks: none twice, and none past its end."""
    ours = [
        m for m in rig.sent if isinstance(m, Fetch | Offer) and m.lease.request == result.job.id
    ]
    (fetch,), length = [m for m in ours if isinstance(m, Fetch)], len(result.job.prompt_token_ids)
    limits, offered = rig.decode.engine.limits, {"target": [], "draft": []}
    for run in (run for m in ours if isinstance(m, Offer) for run in m.runs):
        offered[run.group] += range(run.first_index, run.first_index + len(run.pages))

    lacking = fetch.wanted_from["target"] if draw.reuse else 0
    expected = {"target": range(lacking, pages_for(length, draw.page_size)), "draft": range(0)}
    if draw.draft_travels and limits.layout == "paired":
        expected["draft"] = expected["target"]
    elif draw.draft_travels:
        size, windowed = limits.draft.page_size, draw.window and draw.draft_kv != "full"
        start = result.prefill_stats.cached_tokens
        if windowed:  # a chain makes a row from the one before
            start = max(0, length - draw.window + 1 - (draw.family in ("eagle3", "mtp")))
        expected["draft"] = range(start // size, pages_for(length, size))
    assert offered == {group: list(pages) for group, pages in expected.items()}
    caches = rig.decode.engine.runner.caches
    assert result.prefill_stats.target_bytes == len(expected["target"]) * caches["target"][0].nbytes
    assert result.prefill_stats.draft_bytes == len(expected["draft"]) * caches["draft"][0].nbytes


def check_draw(seed, family, settings_for, solo, seen):
    rng = random.Random(seed)
    draw = Draw.at_random(rng, family)
    candidates = PROMPTS if draw.page_size > 64 else PROMPTS[:-2]
    prompts = rng.choices(candidates, k=6)
    settings = settings_for(family) | draw.settings(max(map(len, prompts)))
    print(seed, draw)
    if refusals := draw.refusals():
        with pytest.raises(SetupError, match="|".join(refusals)) as refused:
            Rig(settings)
        seen.update(named for named in refusals if named in str(refused.value))
        return

    rig, results = Rig(settings, seed=seed), {}
    spy = DraftSpy(rig)
    watch_padding(rig, draw, seen)
    for prompt in prompts:
        # Decode also computes some prompts itself, over pages that hand-offs have left cached.
        local = not draw.disaggregated or rng.random() < 0.25
        results[rig.submit(prompt, COUNT, local=local).job.id] = local
        for _ in range(rng.choice([0, 0, 2, 10, 60])):
            rig.tick()
    longest = max(
        rig.finish(*rig.results.values()), key=lambda result: len(result.job.prompt_token_ids)
    )
    # The longest prompt comes again, and goes both ways over whatever is still cached of it.
    for local in (False, True) if draw.disaggregated else (True,):
        results[rig.generate(longest.job.prompt_token_ids, COUNT, local=local).job.id] = local
    rig.assert_clean()

    for id, local in results.items():
        result = rig.results[id]
        tokens, trace, logits = solo(
            family, tuple(result.job.prompt_token_ids), draw.window, local or draw.draft_travels
        )
        assert (result.tokens, result.trace) == (tokens, trace)
        seen.update(f"accepted {count}" for count in trace)
        assert torch.equal(torch.cat(spy.of(result)), logits)
        assert result.prefill_stats.route == ("local" if local else "disaggregated")
        if not local:
            check_pages_sent(rig, draw, result)
        seen[f"reuse, {rig.decode.engine.limits.layout}"] += result.prefill_stats.cached_tokens > 0
    seen[f"preemption, {rig.decode.engine.limits.layout}"] += rig.decode.status().preemptions


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("draws", [DRAWS, pytest.param(10 * DRAWS, marks=pytest.mark.slow)])
def test_every_draw_is_exact_or_refused(settings_for, solo, draws):
    seen = {family: Counter() for family in ALL_FAMILIES}
    for seed, family in enumerate(ALL_FAMILIES * draws):
        check_draw(seed, family, settings_for, solo, seen[family])
    print(seen)
    for counts in seen.values():
        each = [f"accepted {count}" for count in (1, 2, 3, 4)] + ["padded steps", "reuse, paired"]
        assert all(counts[event] for event in each)
        assert any(count for event, count in counts.items() if "preemption" in event)
    # Also six refusals, and reuse and preemption under three layouts, all came up.
    assert len(sum(seen.values(), Counter())) == 4 + 1 + 6 + 6
