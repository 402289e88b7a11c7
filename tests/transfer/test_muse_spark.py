"""Muse Spark keeps its acceptance over a hand-off, and loses it if draft KV stays behind.

This is deploy/topologies/muse-spark-gpu.yaml with tiny models: NVFP4 experts, four ranks for each
role, DFlash 2, seven drafts and rejection sampling. The ranks are threads, with real gloo and NIXL.
"""

from statistics import mean

from splitflash.messages import SamplingOptions
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support.muse_spark import BLOCK_SIZE, NUM_NEW_TOKENS, PROMPTS
from tests.support.rig import Rig


def sample_answers(settings, route):
    """Return each request's tokens, and how many of them each step yielded."""
    with Rig(settings, transport=NixlTransport) as rig:
        assert {len(ranks) for ranks in rig.ranks.values()} == {4}
        results = [
            rig.submit(prompt, NUM_NEW_TOKENS, sampling=SamplingOptions(temperature=1, seed=seed))
            for seed, prompt in enumerate(PROMPTS * 2)
        ]
        rig.finish(*results)
        rig.assert_clean(fallbacks=0)
    assert {result.prefill_stats.route for result in results} == {route}
    return [(result.tokens, result.trace) for result in results]


def accepted_counts(answers):
    return [count for _, trace in answers for count in trace]


def test_acceptance_equals_aggregated_and_is_lower_without_draft_kv(
    muse_spark_settings, monkeypatch
):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    aggregated = sample_answers(muse_spark_settings | {"prefill.replicas": 0}, "local")
    disaggregated = sample_answers(muse_spark_settings, "disaggregated")
    without_draft_kv = sample_answers(
        muse_spark_settings | {"transfer.draft_kv": "off"}, "disaggregated"
    )

    assert disaggregated == aggregated
    assert {1, BLOCK_SIZE} < set(accepted_counts(aggregated))
    # The answers are sampled, so the two requests for one prompt do not always agree.
    assert aggregated[: len(PROMPTS)] != aggregated[len(PROMPTS) :]
    assert mean(accepted_counts(without_draft_kv)) < 0.8 * mean(accepted_counts(aggregated))
