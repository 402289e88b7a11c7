"""Times work on the device."""

import time
from collections.abc import Callable

from splitflash.bench.gpu.check_setup import CheckSetup


def time_as_graph(setup: CheckSetup, work: Callable[[], object]) -> float:
    """Return the seconds that the work takes as a graph, in which launches cost nothing."""
    sizes = setup.speed_sizes
    device = setup.open_device()
    (replay,) = device.capture([work])

    def synchronize() -> None:
        wait_for_all_work = device.download([])
        wait_for_all_work()

    round_times_s = []
    for _ in range(sizes.num_rounds):
        synchronize()
        started_at = time.perf_counter()
        for _ in range(sizes.num_replays):
            replay()
        synchronize()
        round_times_s.append(time.perf_counter() - started_at)
    return min(round_times_s) / sizes.num_replays
