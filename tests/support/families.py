"""Tiny drafters of every family, good enough that their accepted counts span the block."""

import copy
import json

import torch
from safetensors.torch import save_file

from splitflash.drafters import describe
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.training.corpus import Sample, choose_taps
from splitflash.training.trainer import Trainer
from tests.support.checkpoints import save_tokenizer

ALL_FAMILIES = [family.methods[0] for family in describe.FAMILIES]
FAMILIES = [family for family in ALL_FAMILIES if family != "mtp"]  # those that fit any model
PROMPT, LENGTH = 12, 36


@torch.no_grad()
def corpus(target, count=256):
    """By transformers, so that it shares no fault with the engine."""
    torch.manual_seed(0)
    prompts = torch.randint(target.config.vocab_size, (count, PROMPT))
    tokens = target.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_length=LENGTH, eos_token_id=None
    )
    hidden = target(tokens[:, :-1], output_hidden_states=True).hidden_states
    taps = choose_taps(target.config.num_hidden_layers)
    states = torch.stack([hidden[tap + 1] for tap in taps], dim=2)
    return [Sample(*pair, PROMPT) for pair in zip(tokens, states, strict=True)]


def train(family, model, samples, folder, steps=30):
    """Saved in float32, so that it drafts exactly as the student does."""
    spec = describe_model(Checkpoint.find(model))
    trainer = Trainer(family, spec, choose_taps(len(spec.architecture.layers)), samples, "cpu")
    for step in range(steps):
        trainer.step(share_left=1 - step / steps)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: x.detach().contiguous() for name, x in trainer.student.tensors().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(trainer.student.config()))
    return trainer


@torch.no_grad()
def save_small_model(target, folder, noise=0.2):
    """The target, blurred."""
    torch.manual_seed(0)
    model = copy.deepcopy(target)
    for parameter in model.model.layers.parameters():
        parameter += noise * parameter.std() * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model
