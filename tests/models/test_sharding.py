"""Tensor parallelism gives each rank its own part of the weights."""

from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import hybrids
from tests.support.logprobs import lookup_settings
from tests.support.rig import Rig


def matrix_sizes(model):
    """Return the number of weights in one matrix of each kind that ranks split."""
    dense, sparse = model.layers
    matrices = (
        model.embedding.matrix,
        model.lm_head.matrix,
        dense.mixer.o_proj,
        dense.feed_forward.down_proj,
        sparse.feed_forward.gate_up_proj,
        sparse.feed_forward.shared_expert.gate_up_proj,
    )
    return [matrix.data.numel() for matrix in matrices]


def test_each_rank_holds_its_share_of_the_weights(glm, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    settings = glm.settings | {"kernels.backend": "reference", "prefill.replicas": 0}
    with Rig(settings | {"decode.tensor_parallel": 2}, transport=NixlTransport) as rig:
        first, second = (matrix_sizes(rank.runner.model) for rank in rig.ranks["decode"])
    unsharded = matrix_sizes(Rig(settings).decode.engine.runner.model)
    assert [a + b for a, b in zip(first, second, strict=True)] == unsharded


def test_each_rank_holds_its_share_of_a_delta_net_and_of_stacked_experts(tmp_path, monkeypatch):
    def sizes(model):
        layer = model.layers[0]
        mixer = layer.mixer
        matrices = (mixer.qkvz_proj, mixer.ba_proj, mixer.out_proj, layer.feed_forward.down_proj)
        return [mixer.rule.conv_weight.numel(), *(matrix.data.numel() for matrix in matrices)]

    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    hybrids.save(tmp_path, "wrapped-moe-stacked")
    settings = lookup_settings(tmp_path)
    settings |= {"kernels.backend": "reference", "prefill.replicas": 0}
    with Rig(settings | {"decode.tensor_parallel": 2}, transport=NixlTransport) as rig:
        first, second = (sizes(rank.runner.model) for rank in rig.ranks["decode"])
    assert first == second
    assert [2 * size for size in first] == sizes(Rig(settings).decode.engine.runner.model)
