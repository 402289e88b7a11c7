"""Measures verification and prefix reuse for a Qwen3.5 of 0.8B parameters, with random weights.

Run it from the project's root: python -m benchmarks.hybrid FOLDER
The model is saved in that folder, unless it is there already.
"""

import argparse
import itertools
import time
from pathlib import Path
from statistics import median

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from splitflash.models.cache_groups import CONV_STATE, RECURRENT_STATE
from tests.support.checkpoints import EOS, SPECIALS
from tests.support.rig import Rig, random_prompt
from tests.support.server import Server, streamed_ids, trace

SHAPE = {
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
}
NUM_STEP_PAIRS = 10


@torch.no_grad()
def save_model(folder, **overrides):
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", eos_token_id=EOS, **SHAPE | overrides)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for name, tensor in model.named_parameters():
        if "A_log" in name:
            tensor.uniform_(-6, 0)  # some heads forget at once, and others remember a whole prompt
        elif "conv1d" in name:
            tensor.normal_(0, 0.3)
        elif "linear_attn.norm" in name:  # the other norms add 1 to their weights
            tensor.fill_(1)
        else:
            tensor.copy_(torch.randn(tensor.shape).mul_(0.02))
    save_tokenizer(folder)
    model.save_pretrained(folder)


def save_tokenizer(folder):
    """Give every token id a text, since `bench serve` times only the chunks that have one."""
    symbols = SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet())
    symbols += [f"w{index}" for index in range(SHAPE["vocab_size"] - len(symbols))]
    vocab = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocab, merges=[("w", "0")]))  # llama.cpp needs a merge
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIALS[EOS])
    tokenizer.save_pretrained(folder)


def measure_steps(rig):
    """Time plain steps in turns with steps of 8 rows. All are accepted, which costs the most."""
    prompt = random_prompt(128)
    num_tokens = 2 + NUM_STEP_PAIRS * (8 + 1)
    rig.decode.engine.lookup_policy.choose = lambda *_: {}
    answer = rig.generate(prompt, num_tokens).tokens
    draft_counts = itertools.cycle([0, 7])

    def look_up(requests, _):
        if not requests or not (count := next(draft_counts)):
            return {}
        return {request: tuple(answer[request.num_output_tokens :][:count]) for request in requests}

    rig.decode.engine.lookup_policy.choose = look_up
    result = rig.submit(prompt, num_tokens)
    # A tick reports the last step's tokens and runs the next step, so this runs one plain step.
    rig.until(lambda: result.tokens)
    verify_s = []
    plain_s = []
    for _ in range(NUM_STEP_PAIRS):
        for times_s in (verify_s, plain_s):
            started_at = time.perf_counter()
            rig.tick()
            times_s.append(time.perf_counter() - started_at)
    rig.finish(result)
    assert result.trace == [1] + [8, 1] * NUM_STEP_PAIRS, result.trace

    ratio = median(verify / plain for verify, plain in zip(verify_s, plain_s, strict=True))
    print(
        f"a plain step takes {median(plain_s) * 1e3:.1f} ms, "
        f"and one of 8 rows {median(verify_s) * 1e3:.1f} ms: {ratio:.2f} plain ones"
    )


def measure_memory(rig):
    runner = rig.decode.engine.runner
    state_bytes = sum(runner.caches[group][0].nbytes for group in (RECURRENT_STATE, CONV_STATE))
    pending_inputs = runner.pending_inputs[0]  # [layer, token, input]
    num_states = 1 + pending_inputs.nbytes / state_bytes
    print(
        f"verifying {pending_inputs.shape[1]} rows takes {pending_inputs.nbytes / 1e6:.2f} MB "
        f"beside a state of {state_bytes / 1e6:.2f} MB: {num_states:.2f} states a request"
    )


def timed_stream(server, prompt, max_tokens, **options):
    """Return the seconds to the first token, and all chunks of the answer."""
    # A random model seldom repeats itself. With only two tokens to choose from, some lookups hit.
    logit_bias = {"100": 100, "101": 100}
    started_at = time.perf_counter()
    stream = server.stream(prompt, max_tokens, logit_bias=logit_bias, **options)
    first_chunk = next(stream)
    first_token_s = time.perf_counter() - started_at
    return first_token_s, [first_chunk, *stream]


def measure_prefix_reuse(server, num_prompt_tokens):
    timed_stream(server, random_prompt(40), max_tokens=2)  # or the first turn pays for the warm-up
    prompt = random_prompt(num_prompt_tokens)
    first_s, chunks = timed_stream(server, prompt, max_tokens=64)

    prompt += streamed_ids(chunks) + random_prompt(20)
    second_s, warm_chunks = timed_stream(server, prompt, max_tokens=32)
    cold_s, cold_chunks = timed_stream(server, prompt, max_tokens=32, cache_salt="cold")
    print(f"first turn {first_s:.2f} s, second {second_s:.2f} s: {second_s / first_s:.1%}")
    print(f"the second turn takes {cold_s:.2f} s when cold")
    counts = trace(warm_chunks[-1])
    print("the same tokens as a cold run:", streamed_ids(warm_chunks) == streamed_ids(cold_chunks))
    print("the same accepted counts as a cold run:", counts == trace(cold_chunks[-1]), counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=2000, help="of the first turn")
    arguments = parser.parse_args()
    if not (arguments.folder / "config.json").exists():
        save_model(arguments.folder)

    settings = {
        "model": str(arguments.folder),
        "speculative.model": "ngram",
        "speculative.adaptive": False,
    }
    rig_settings = {"prefill.replicas": 0, "speculative.num_speculative_tokens": 15}
    rig = Rig(settings | rig_settings, checked=False, threads=2)
    measure_steps(rig)
    measure_memory(rig)
    del rig

    with Server(settings | {"speculative.num_speculative_tokens": 3}, prints_log=False) as server:
        measure_prefix_reuse(server, arguments.prompt_tokens)
        server.assert_clean()


if __name__ == "__main__":
    main()
