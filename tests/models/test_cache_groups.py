"""A model's cache groups follow from its layers."""

from dataclasses import replace

from splitflash.models.cache_groups import locate_layer, target_groups
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model


def test_layers_share_a_group_only_with_the_same_window_and_kv_shape(tiny):
    architecture = describe_model(Checkpoint.find(tiny.model)).architecture
    full = architecture.layers[0]
    sliding = full.with_attention(window=8)
    other_shape = full.with_attention(num_kv_heads=1, head_dim=32)
    groups = target_groups(replace(architecture, layers=(full, sliding, other_shape, full)))

    assert {group.name: (group.layer_ids, group.num_heads, group.window) for group in groups} == {
        "target": ((0, 3), 2, None),
        "target_window_8": ((1,), 2, 8),
        "target_1x32": ((2,), 1, None),
    }
    assert locate_layer(groups, 3) == ("target", 1)
