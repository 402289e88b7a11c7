"""These helpers make tiny drafters of every family for tests.

The drafters are trained just enough that their accepted counts range from none to all drafts.
"""

import copy
import json
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from splitflash.drafters import describe
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.training.corpus import Sample, choose_aux_layer_ids
from splitflash.training.trainer import Trainer
from tests.support import model_variants
from tests.support.checkpoints import save_tokenizer

ALL_FAMILIES = [family.methods[0] for family in describe.FAMILIES]
# These fit any target. MTP is left out, because its layer is part of the target's checkpoint.
FAMILIES = [family for family in ALL_FAMILIES if family != "mtp"]

NUM_PROMPT_TOKENS = 12
NUM_SAMPLE_TOKENS = 36


def save_variant(folder, variant):
    """Save a target of `model_variants`. The result is in the form of `tiny`, with no drafter."""
    target = model_variants.save(folder, variant)
    settings = {"model": str(folder), "scheduler.prefill_chunk": 20}
    return SimpleNamespace(target=target, model=str(folder), settings=settings)


@torch.no_grad()
def corpus(target, count=256):
    """Return `count` samples with random prompts and the target's greedy answers.

    transformers generates them, so that they share no fault with the engine.
    """
    torch.manual_seed(0)
    prompts = torch.randint(target.config.get_text_config().vocab_size, (count, NUM_PROMPT_TOKENS))
    token_ids = target.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_length=NUM_SAMPLE_TOKENS,
        eos_token_id=None,
    )
    states = aux_hidden_states(target, token_ids[:, :-1])
    return [Sample(token_ids[i], states[i], NUM_PROMPT_TOKENS) for i in range(count)]


@torch.no_grad()
def aux_hidden_states(target, token_ids):
    """Return the states that a corpus stores, as `[batch, position, aux_layer, hidden_size]`."""
    hidden_states = target(token_ids, output_hidden_states=True).hidden_states
    layer_ids = choose_aux_layer_ids(target.config.get_text_config().num_hidden_layers)
    # Entry 0 of `hidden_states` is the embedding, and the last is taken after the final norm.
    return torch.stack([hidden_states[layer_id + 1] for layer_id in layer_ids], dim=2)


def make_trainer(family, model, samples):
    """Return a trainer with a new student, for the target in the folder `model`."""
    spec = describe_model(Checkpoint.find(model))
    aux_layer_ids = choose_aux_layer_ids(len(spec.architecture.layers))
    return Trainer(family, spec, aux_layer_ids, samples, "cpu")


def train(family, model, samples, folder, steps=30):
    """Train a drafter, save it in `folder`, and return its trainer.

    The weights are saved in float32, so that the served drafter drafts exactly as the student does.
    """
    trainer = make_trainer(family, model, samples)
    for step in range(steps):
        trainer.step(time_left_fraction=1 - step / steps)

    folder.mkdir(parents=True, exist_ok=True)
    exported = trainer.student.export_tensors()
    tensors = {name: tensor.detach().contiguous() for name, tensor in exported.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(trainer.student.export_config()))
    return trainer


@torch.no_grad()
def save_small_model(target, folder, noise=0.2):
    """Save a copy of the target with noise in its layers, to serve as a draft model."""
    torch.manual_seed(0)
    model = copy.deepcopy(target)
    for parameter in model.model.layers.parameters():
        parameter += noise * parameter.std() * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model
