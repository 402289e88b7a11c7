"""A random model seldom repeats itself, so tests of the engine script its lookups."""

import random

from splitflash.engine.lookup.policy import LookupPolicy


class ScriptedLookups(LookupPolicy):
    """Gives half of the requests lookups of a random length, which are right up to a random place.

    `answer_of(job)` returns the token ids that the job has to yield.
    """

    def __init__(self, spec, answer_of, seed=0):
        super().__init__(spec)
        self._answer_of = answer_of
        self._random = random.Random(seed)

    def choose(self, requests, draft_length):
        rng = self._random
        lookups = {}
        for request in requests:
            if rng.random() < 0.5:
                continue
            num_tokens = rng.randint(1, self._max_tokens)
            right = self._answer_of(request.job)[request.num_output_tokens :][: rng.randint(0, 15)]
            wrong = [rng.randrange(4, 260) for _ in range(num_tokens)]
            lookups[request] = tuple((right + wrong)[:num_tokens])
        return lookups


def script_lookups(rig, answer_of, seed=0):
    engine = rig.decode.engine
    assert engine.lookup_policy
    engine.lookup_policy = ScriptedLookups(engine.spec, answer_of, seed)
