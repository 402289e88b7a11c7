"""Measures what the disk tier saves after a restart and under eviction, and what it costs decode.

Run it from the project's root: python -m benchmarks.tiers FOLDER [PART ...]
The windowed and the hybrid model are saved in that folder, unless they are there already. The
tier is there too, so it should be on the disk that is to be measured.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from statistics import mean, median, stdev

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from benchmarks import hybrid
from benchmarks.long_prompt import TOKENIZER, filler_token_ids, timed_stream
from splitflash.config.schema import DEFAULT_MODEL
from tests.support.rig import random_prompt
from tests.support.server import Server, ids, streamed_ids, trace
from tests.support.tiers import entries, on_disk

PARTS = ("plain", "windowed", "hybrid", "conversations")
FIXED_DRAFTS = {"speculative.adaptive": False}  # so that two runs take the same steps
NUM_PROMPT_TOKENS = 2000
WINDOW = 512
NUM_CONVERSATIONS = 8
NUM_TURNS = 4
POOL_TOKENS = 2048


def save_windowed_model(folder):
    """Save SmolLM2 as a Qwen2 in which five of every six layers slide. Its drafter still fits."""
    TOKENIZER.save_pretrained(folder)
    shutil.copy(hf_hub_download(DEFAULT_MODEL, "generation_config.json"), folder)
    tensors = load_file(hf_hub_download(DEFAULT_MODEL, "model.safetensors"))
    for name, weight in list(tensors.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            tensors[name.replace("weight", "bias")] = torch.zeros(len(weight), dtype=weight.dtype)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads(Path(hf_hub_download(DEFAULT_MODEL, "config.json")).read_text())
    pattern = ["sliding_attention"] * 5 + ["full_attention"]
    config |= {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "layer_types": pattern * (config["num_hidden_layers"] // len(pattern)),
    }
    (folder / "config.json").write_text(json.dumps(config))


def prepare_model(name, folder):
    """Return the settings that serve a model, after saving it if need be."""
    if name == "plain":
        return FIXED_DRAFTS
    if not (folder / "config.json").exists():
        (hybrid.save_model if name == "hybrid" else save_windowed_model)(folder)
    drafts = {"speculative.model": "dflash"}
    if name == "hybrid":
        drafts = {"speculative.model": "ngram", "speculative.num_speculative_tokens": 3}
    return FIXED_DRAFTS | drafts | {"model": str(folder)}


def drop_from_page_cache(files):
    """Make the next read of these files go to the disk, as after a reboot."""
    for file in files:
        with file.open() as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_restart(name, settings, tier, num_prompts):
    """Kill a 1P1D server, and send its prompts to the next. Half come from the disk itself."""
    settings = settings | on_disk(tier, gib=16)
    stream = hybrid.timed_stream if name == "hybrid" else timed_stream
    make_prompt = random_prompt if name == "hybrid" else filler_token_ids
    prompts = [make_prompt(NUM_PROMPT_TOKENS, seed) for seed in range(num_prompts)]
    with Server(settings, prints_log=False) as server:
        cold_runs = [stream(server, prompt, max_tokens=24) for prompt in prompts]
        server.assert_clean()
        for process in server.family():
            process.kill()
    megabytes = sum(file.stat().st_size for file in entries(tier)) / 1e6 / num_prompts
    print(f"{name}: each prompt takes {megabytes:.0f} MB")

    with Server(settings, prints_log=False) as server:
        for index, (prompt, (cold_s, cold)) in enumerate(zip(prompts, cold_runs, strict=True)):
            source = "the page cache"
            if index >= num_prompts / 2:
                source = "the disk"
                drop_from_page_cache(entries(tier))
            warm_s, warm = stream(server, prompt, max_tokens=24)
            is_same = (streamed_ids(warm), trace(warm[-1])) == (streamed_ids(cold), trace(cold[-1]))
            print(
                f"  cold {cold_s:.2f} s, from {source} {warm_s:.3f} s: {warm_s / cold_s:.1%}. "
                f"The same ids and accepted counts: {is_same}, in {len(trace(warm[-1]))} steps"
            )
            server.assert_clean()


def measure_conversations(tier):
    """Send each turn to a server with the tier and to one without, which take turns to go first."""
    settings = FIXED_DRAFTS | {"kv_cache.max_tokens": POOL_TOKENS}
    histories = [filler_token_ids(544, seed) for seed in range(NUM_CONVERSATIONS)]
    with (
        Server(settings, prints_log=False) as plain,
        Server(settings | on_disk(tier, gib=16), prints_log=False) as tiered,
    ):
        num_computed = {plain: 0, tiered: 0}
        ratios = []
        for turn in range(NUM_TURNS):
            for index, history in enumerate(histories):
                history += filler_token_ids(24, seed=100 * turn + index + 100)
                replies = {}
                for server in (plain, tiered) if (turn + index) % 2 else (tiered, plain):
                    replies[server] = server.generate(history, 96, ignore_eos=True)
                    server.assert_clean()
                    usage = replies[server]["usage"]
                    num_cached = usage["prompt_tokens_details"]["cached_tokens"]
                    num_computed[server] += len(history) - num_cached
                assert ids(replies[tiered]) == ids(replies[plain])
                assert trace(replies[tiered]) == trace(replies[plain])
                decode_s = {
                    server: reply["meta_info"]["timing"]["decode"]
                    for server, reply in replies.items()
                }
                ratios.append(decode_s[tiered] / decode_s[plain])
                history += ids(replies[plain])
        num_dropped = tiered.metrics()["splitflash:tier_dropped_pages_total"]

    print(f"conversations of {sum(map(len, histories))} tokens, and pools of {POOL_TOKENS}:")
    print(
        f"  prompt tokens computed: {num_computed[plain]} without the tier, {num_computed[tiered]} "
        f"with it ({num_computed[tiered] / num_computed[plain]:.0%}). "
        f"Pages dropped: {num_dropped:.0f}"
    )
    print(
        f"  decode time with the tier, over {len(ratios)} pairs: median {median(ratios) - 1:+.1%}, "
        f"mean {mean(ratios) - 1:+.1%}, standard error {stdev(ratios) / len(ratios) ** 0.5:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--prompts", type=int, default=4, help="for each restart")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as tier:
            if part == "conversations":
                measure_conversations(Path(tier))
            else:
                settings = prepare_model(part, arguments.folder / part)
                measure_restart(part, settings, Path(tier), arguments.prompts)


if __name__ == "__main__":
    main()
