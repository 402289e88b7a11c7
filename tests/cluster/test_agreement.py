"""A generation's later workers are held to what its first workers have settled."""

import pytest

from splitflash.assembly.models import find_models
from splitflash.cluster.agreement import Agreement, check_protocol_version
from splitflash.config.load import load_config
from splitflash.errors import SetupError
from splitflash.messages import PROTOCOL_VERSION

PASSED = dict.fromkeys(("target", "draft"), frozenset([16]))


@pytest.fixture
def agreement(tiny):
    """Give the agreement of a 1P1D on GPUs, of which only the decode worker has started."""
    config = load_config(flags=tiny.settings | {"kv_cache.max_tokens": None})
    agreement = Agreement(config, find_models(config), "cuda")
    agreement.settle_page_sizes({"decode": PASSED})
    return agreement


def test_the_first_worker_of_each_role_sizes_that_roles_pools_for_good(agreement):
    def num_tokens(role):
        return agreement.deployment.engines[role].cache.num_target_tokens

    agreement.settle_gpu_bytes({"decode": 1 << 30})
    decode_tokens = num_tokens("decode")
    assumed_prefill_tokens = num_tokens("prefill")
    assert agreement.needs_gpu_bytes("prefill")

    agreement.settle_gpu_bytes({"prefill": 1 << 29})
    prefill_tokens = num_tokens("prefill")
    assert prefill_tokens < assumed_prefill_tokens
    assert not agreement.needs_gpu_bytes("prefill")

    agreement.settle_gpu_bytes({"prefill": 1 << 31, "decode": 1 << 31})
    assert (num_tokens("prefill"), num_tokens("decode")) == (prefill_tokens, decode_tokens)


def test_a_later_worker_with_other_kernels_weights_or_protocol_is_refused(agreement):
    agreement.check_page_sizes("prefill-0", "prefill", PASSED)
    with pytest.raises(SetupError, match="prefill-1 fails the check of draft"):
        agreement.check_page_sizes("prefill-1", "prefill", PASSED | {"draft": frozenset([32])})

    agreement.check_weights("decode-0", "a")
    with pytest.raises(SetupError, match="decode-1 has loaded other weights"):
        agreement.check_weights("decode-1", "b")
    agreement.check_weights("decode-2", "a")

    with pytest.raises(SetupError, match="decode-3 and the router disagree on protocol_version"):
        check_protocol_version("decode-3", PROTOCOL_VERSION + 1)
