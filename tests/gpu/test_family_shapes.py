"""The layers that the GPU check writes out are those that the real families make."""

from dataclasses import fields, is_dataclass

import pytest

from splitflash.bench.gpu.sizes import FAMILY_SHAPES
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from tests.support.model_variants import make_config

TINY_VARIANTS = {
    "Muse Glimmer": "muse-glimmer",
    "Muse Spark": "muse-spark",
    "Gemma-4-31B": "gemma4",
    "Gemma-4-26B-A4B": "gemma4-experts",
    "gpt-oss-120b": "gpt-oss",
    "MiniMax-M2.7": "minimax-m2",
}


def without_numbers(spec):
    """Keep a spec's names, flags and activation, and which of its parts and options are set."""
    if is_dataclass(spec):
        return {field.name: without_numbers(getattr(spec, field.name)) for field in fields(spec)}
    return "numbers" if type(spec) in (int, float, tuple) else spec


@pytest.mark.parametrize("name", FAMILY_SHAPES)
def test_a_checked_model_has_the_parts_of_its_family(name, tmp_path):
    make_config(TINY_VARIANTS[name]).save_pretrained(tmp_path)
    real = describe_model(Checkpoint.find(str(tmp_path))).architecture
    checked = FAMILY_SHAPES[name].architecture

    assert without_numbers(checked) == without_numbers(real)
    for layer_id in (0, -1):  # in a family that has windows, only the first of these slides
        assert without_numbers(checked.layers[layer_id]) == without_numbers(real.layers[layer_id])
