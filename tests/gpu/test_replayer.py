"""The replayer fails on each thing that a CUDA graph would get wrong."""

from types import SimpleNamespace

import pytest
import torch

from splitflash.bench.gpu.replayer import Replayer, ReplayError


def capture(step):
    return torch.inference_mode()(*torch.inference_mode()(Replayer().capture)([step]))


def test_a_replay_reads_its_inputs_anew_and_overwrites_its_result():
    x = torch.arange(4)
    replay = capture(lambda: (x * 2 + 1)[x[:2]].to(torch.float32))
    first = replay()
    assert first.tolist() == [1, 3]
    x.copy_(torch.tensor([2, 3, 4, 0]))
    assert replay() is first
    assert first.tolist() == [9, 1]


@pytest.mark.parametrize(
    "change",
    [{"x": torch.ones(4)}, {"count": 3}, {"factor": 3}, {"turns": 1}, {"turns": 3}],
    ids=str,
)
def test_a_changed_address_shape_number_or_path_fails(change):
    host = SimpleNamespace(x=torch.ones(4), count=2, factor=2, turns=2)
    replay = capture(lambda: [host.x[: host.count] * host.factor for _ in range(host.turns)])
    replay()
    vars(host).update(change)
    with pytest.raises(ReplayError):
        replay()


def test_a_step_must_join_its_side_stream():
    device, x = Replayer(), torch.zeros(1)
    join = device.run_on_side_stream(lambda: x.add_(1))
    with pytest.raises(ReplayError, match="side stream"):
        device.download([x])
    join()
    assert device.download([x])() == [[1]]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.tolist(),
        lambda x: x[0].item(),
        lambda x: float(x[0]),
        lambda x: x.numpy(),
        lambda x: bool(x.any()),
        lambda x: x[x > 1],
        lambda x: x[x[0]],
        lambda x: x[: x[1]],
        lambda x: x[[0, 1]],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: x.repeat_interleave(x),
        lambda x: x.__setitem__(0, 1),
        lambda x: x + torch.tensor([1]),
        lambda x: Replayer().upload([1]),
    ],
)
def test_a_read_by_the_host_or_a_copy_from_it_fails(step):
    x = torch.arange(4)
    with pytest.raises(ReplayError):
        capture(lambda: step(x))
