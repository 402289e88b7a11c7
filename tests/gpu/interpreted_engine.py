"""Serves three requests in 1P1D on the interpreted Triton kernels, and on the reference kernels.

test_interpreted.py runs this as `python -m tests.gpu.interpreted_engine SETTINGS_JSON MAX_TOKENS`.
"""

import json
import sys

import torch

from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS
from splitflash.messages import Constraints, SamplingOptions
from tests.gpu.interpreter import interpreted_kernels

SAMPLINGS = [
    SamplingOptions(),
    SamplingOptions(temperature=0.5, top_k=9, top_p=0.9, seed=1),
    SamplingOptions(temperature=0.3, coupled=True),
]
CONSTRAINTS = [None, Constraints(repetition_penalty=1.1, frequency_penalty=0.1), None]


def main(settings, max_tokens):
    kernels = interpreted_kernels()
    torch.set_num_threads(1)
    # These import transformers, which may import triton. So they wait until its mode is chosen.
    from tests.support.rig import Rig, random_prompt
    from tests.support.spies import on_each_plan

    def serve(rig):
        results = [
            rig.submit(random_prompt(13 + index), max_tokens, sampling=sampling, constraints=own)
            for index, (sampling, own) in enumerate(zip(SAMPLINGS, CONSTRAINTS, strict=True))
        ]
        rig.finish(*results)
        assert {result.prefill_stats.route for result in results} == {"disaggregated"}
        rig.assert_clean()
        return [(result.tokens, result.trace) for result in results]

    expected = serve(Rig(settings | {"kernels.backend": "reference"}))
    rig = Rig(settings, kernels=kernels, fast=ALL_FAST_PATHS)
    plans = []
    for worker in rig.workers.values():
        on_each_plan(worker, plans.append)
    answers = serve(rig)

    assert answers == expected, f"{answers} != {expected}"
    tokens_per_step = {count for _, trace in expected for count in trace}
    assert {1, 2} < tokens_per_step, "too few drafts were accepted to show anything"
    assert any(plan.num_padding for plan in plans)
    assert any(plan.pass_shape for plan in plans) == ("kernels.max_graph_tokens" in settings)
    assert rig.decode.engine.runner.num_eager_steps == 0


if __name__ == "__main__":
    main(settings=json.loads(sys.argv[1]), max_tokens=int(sys.argv[2]))
