"""The fake accelerator refuses each thing that would wait on a GPU, or go wrong in a CUDA graph."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.fake_accelerator import AcceleratorMisuseError, FakeAccelerator


def capture(step):
    """Capture and replay in inference mode, as the model runner does."""
    with torch.inference_mode():
        (replay,) = FakeAccelerator().capture([step])
    return torch.inference_mode()(replay)


def test_a_replay_reads_its_inputs_anew_and_overwrites_its_result():
    x = torch.arange(4)
    replay = capture(lambda: (x * 2 + 1)[x[:2]].to(torch.float32))
    result = replay()
    assert result.tolist() == [1, 3]

    x.copy_(torch.tensor([2, 3, 4, 0]))
    assert replay() is result
    assert result.tolist() == [9, 1]


CHANGES = {
    "another address": {"x": torch.ones(4)},
    "another shape": {"length": 3},
    "another number": {"factor": 3},
    "fewer ops": {"num_repeats": 1},
    "more ops": {"num_repeats": 3},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_must_do_what_was_captured(change):
    host = SimpleNamespace(x=torch.ones(4), length=2, factor=2, num_repeats=2)
    replay = capture(lambda: [host.x[: host.length] * host.factor for _ in range(host.num_repeats)])
    replay()
    vars(host).update(CHANGES[change])
    with pytest.raises(AcceleratorMisuseError):
        replay()


def test_a_step_must_join_its_side_stream():
    device = FakeAccelerator()
    x = torch.zeros(1)
    join = device.run_on_side_stream(lambda: x.add_(1))
    with pytest.raises(AcceleratorMisuseError, match="side stream"):
        device.download([x])
    join()
    get_values = device.download([x])
    assert get_values() == [[1]]


STEPS_THAT_NEED_THE_HOST = {
    "tolist": lambda x: x.tolist(),
    "item": lambda x: x[0].item(),
    "float": lambda x: float(x[0]),
    "numpy": lambda x: x.numpy(),
    "bool": lambda x: bool(x.any()),
    "a mask as index": lambda x: x[x > 1],
    "a scalar tensor as index": lambda x: x[x[0]],
    "a tensor as the end of a slice": lambda x: x[: x[1]],
    "a list as index": lambda x: x[[0, 1]],
    "nonzero": lambda x: x.nonzero(),
    "where with one argument": lambda x: torch.where(x > 0),
    "repeats from a tensor": lambda x: x.repeat_interleave(x),
    "assigning a number": lambda x: x.__setitem__(0, 1),
    "a tensor from a list": lambda x: x + torch.tensor([1]),
    "an upload": lambda x: FakeAccelerator().upload([1]),
}


@pytest.mark.parametrize("name", STEPS_THAT_NEED_THE_HOST)
def test_a_graph_may_neither_read_on_the_host_nor_copy_from_it(name):
    x = torch.arange(4)
    with pytest.raises(AcceleratorMisuseError):
        capture(lambda: STEPS_THAT_NEED_THE_HOST[name](x))
