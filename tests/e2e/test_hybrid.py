"""A hybrid model's recurrent state travels over NIXL, between real workers."""

from tests.support.rig import random_prompt
from tests.support.server import Server, ids


def test_two_turns_are_exact_and_the_second_resumes_from_a_snapshot(hybrid):
    with Server(hybrid.settings | {"scheduler.prefill_chunk": 48}) as server:
        prompt = random_prompt(110)
        cached_tokens = []
        for _ in range(2):
            reply = server.generate(prompt, 30, ignore_eos=True)
            assert ids(reply) == hybrid.ref(prompt, 30)
            assert reply["meta_info"]["route"] == "disaggregated"
            cached_tokens.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
            prompt = prompt + ids(reply) + random_prompt(9)
        assert cached_tokens == [0, 96]
        server.assert_clean()
