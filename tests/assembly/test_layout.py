"""What `auto` picks and what is refused, over faked capabilities and against the manual."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.config.load import load_config
from splitflash.errors import SetupError
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.select import verified_page_sizes
from tests.support.rig import Rig, random_prompt

ALL = frozenset({16, 32, 64, 128, 256})


def deploy(tiny, settings, *, prefill=ALL, decode=ALL, target=ALL):
    config = load_config(flags=tiny.settings | settings)
    drafts = {"prefill": prefill, "decode": decode}
    capabilities = {role: {"target": target, "draft": frozenset(drafts[role])} for role in drafts}
    return resolve(config, find_models(config), "cpu", capabilities)


def test_auto_never_picks_what_would_be_refused(tiny):
    hardware = [ALL, {64}, {16, 64}, {64, 256}]
    transfers = ["auto", "full", "window", "off"]
    for size, transfer, prefill, decode in itertools.product(
        [16, 64], transfers, hardware, hardware
    ):
        base = {"kv_cache.page_size": size, "transfer.draft_kv": transfer, "speculative.window": 32}
        chosen = deploy(tiny, base, prefill=prefill, decode=decode)
        cache = chosen.engines["decode"].cache
        usable = decode if transfer == "off" else set(prefill) & set(decode)
        assert cache.pool_of["draft"].page_size in usable
        assert (cache.draft_layout == "paired") == (size in usable and transfer != "window")
        assert (size not in usable) == any("not verified" in note for note in chosen.notes)
        spelled_out = {
            "speculative.kv_layout": cache.draft_layout,
            "speculative.page_size": cache.pool_of["draft"].page_size,
            "transfer.draft_kv": chosen.draft_transfer,
        }
        assert (
            deploy(tiny, base | spelled_out, prefill=prefill, decode=decode).engines
            == chosen.engines
        )


@pytest.mark.parametrize(
    ("settings", "hardware", "named"),
    [
        ({"speculative.kv_layout": "paired"}, {"decode": {64}}, r"pages of 16.*\[64\]"),
        ({"speculative.page_size": 32}, {"prefill": {64}}, "pages of 32"),
        ({}, {"prefill": {64}, "decode": {128}}, "no page size"),
        ({}, {"target": frozenset({64})}, r"page_size=16.*\[64\]"),
        ({"prefill.speculative.window": 8}, {}, "disagree on speculative.window"),
        (
            {"prefill.speculative.kv_layout": "paired", "decode.speculative.kv_layout": "unpaired"},
            {},
            "disagree on speculative.kv_layout",
        ),
        ({"max_model_len": 641}, {}, "has 640 positions"),
        ({"kv_cache.max_tokens": 15}, {}, "holds no request"),
    ],
)
def test_refusals_name_the_clash(tiny, settings, hardware, named):
    with pytest.raises(SetupError, match=named):
        deploy(tiny, settings, **hardware)


def test_the_start_up_check_finds_the_sizes_that_a_back_end_gets_wrong():
    class Flawed(ReferenceKernels):
        def attention(self, q, cache, layer, metadata, options):
            if cache.shape[4] == 256:
                raise RuntimeError("out of shared memory")
            if cache.shape[4] == 16:
                options = replace(options, causal=True)
            return super().attention(q, cache, layer, metadata, options)

    assert verified_page_sizes(Flawed(), ALL, (4, 2, 16), torch.bfloat16, "cpu") == {32, 64, 128}


def manual_rows():
    text = (Path(__file__).parents[2] / "docs/draft-kv.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (yes|no) \| (.*) \|$", text, re.MULTILINE)
    return [(layout, windowed == "yes", rest.split(" | ")) for layout, windowed, rest in rows]


def test_the_manuals_table_is_what_the_code_does(tiny):
    rows = manual_rows()
    prompt = random_prompt(100)
    layouts = ["auto", "paired", "unpaired", "dense"]
    assert [row[:2] for row in rows] == list(itertools.product(layouts, [False, True]))
    for layout, windowed, cells in rows:
        base = {"speculative.kv_layout": layout, "speculative.window": 20 if windowed else None}
        observed = []
        for transfer in ("auto", "full", "window", "off"):
            try:
                rig = Rig(tiny.settings | base | {"transfer.draft_kv": transfer})
            except SetupError:
                observed.append("refused")
                continue
            page_bytes = rig.decode.engine.runner.caches["draft"][0].nbytes
            sent = {0: "nothing", 2: "the window", 7: "all"}
            observed.append(sent[rig.generate(prompt, 2).prefill_stats.draft_bytes // page_bytes])
        rig = Rig(tiny.settings | base | {"prefill.replicas": 0})
        cached = [rig.generate(prompt, 2).prefill_stats.cached_tokens for _ in range(2)][1]
        observed.append({0: "none", 80: "up to the window", 96: "whole"}[cached])
        assert observed == cells, (layout, windowed)
        assert (cached == 0) == any("No prefix" in note for note in rig.deployment.notes)
