"""Has decode workers make test reads from prefill workers, before one of a pair is ready.

The request is a message like any other, so a decode worker that already serves goes on serving.
The deadline is kept on this side too, since a worker cannot time a call to NIXL that hangs.
"""

import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import zmq

from splitflash.errors import SetupError
from splitflash.messages import Probe, ProbeResult, TransferRate, decode, encode
from splitflash.router.dispatch.connection import WorkerAddress
from splitflash.wire import Keys, dial

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.1
# A worker's own deadline passes first, because its result says more than its silence.
_ANSWER_TIMEOUT_FACTOR = 1.5


class Link(NamedTuple):
    """Names a pair of workers between which pages travel."""

    prefill: WorkerAddress
    decode: WorkerAddress


def probe_links(
    links: list[Link], keys: Keys, timeout_s: float, is_running: Callable[[str], bool]
) -> list[str | None]:
    """Probe all links at once. Return an error for each, or None where the test read has passed.

    A link is left out if one of its workers is removed meanwhile. That says nothing of the other.
    """
    results = _run_probes(links, keys, timeout_s, is_running, is_timed=False)
    return [_describe_failure(link, result, timeout_s) for link, result in results]


def log_rates(
    links: list[Link], keys: Keys, timeout_s: float, is_running: Callable[[str], bool]
) -> None:
    """Time a read on each link and log its rate, and warn if GPU memory travels over TCP.

    The links have been probed, so no time goes into connecting. They take turns, since reads at the
    same time would share a network card, and a reader could not tell whose bytes came over TCP.
    No read begins after `timeout_s`, so that thousands of links do not hold up a start.
    """
    deadline = time.monotonic() + timeout_s
    tcp_pairs_by_remedy: defaultdict[str, list[str]] = defaultdict(list)
    for num_timed, link in enumerate(links):
        if time.monotonic() >= deadline:
            log.info("The rates of %d more links are not measured", len(links) - num_timed)
            break
        rate = _time_link(link, keys, timeout_s, is_running)
        if rate is None:
            continue
        source = f"from {link.prefill.name}"
        route = ", over TCP" if rate.is_over_tcp else ""
        log.info("%s reads %s at %.2f GiB/s%s", link.decode.name, source, rate.gib_per_s, route)
        if rate.remedy:
            tcp_pairs_by_remedy[rate.remedy].append(f"{source} to {link.decode.name}")
    for remedy, pairs in tcp_pairs_by_remedy.items():
        log.warning(
            "GPU memory travels over TCP %s, so a hand-off may take longer than its prefill. %s",
            ", ".join(pairs),
            remedy,
        )


def check_later_worker(
    name: str, results: list[str | None], *, is_only_decode_worker: bool
) -> None:
    """Refuse a replacement or added worker if all its test reads have failed.

    If some pass, the fault may well be its peers', and only those pairs are avoided. The only
    decode worker is never refused, because it can compute the prompts itself.
    """
    errors = [error for error in results if error]
    num_passed = len(results) - len(errors)
    if errors and not num_passed and not is_only_decode_worker:
        raise SetupError(errors[0])
    for error in errors:
        log.warning(error)
    if results:
        log.info("%s has passed %d of %d test reads", name, num_passed, len(results))


def _time_link(
    link: Link, keys: Keys, timeout_s: float, is_running: Callable[[str], bool]
) -> TransferRate | None:
    """Return the link's rate, or None if the read has failed or one of its workers is gone."""
    for _, result in _run_probes([link], keys, timeout_s, is_running, is_timed=True):
        if result and result.rate:
            return result.rate
        cause = result.error if result else _describe_failure(link, None, timeout_s)
        log.warning("%s cannot time a read from %s: %s", link.decode.name, link.prefill.name, cause)
    return None


def _run_probes(
    links: list[Link],
    keys: Keys,
    timeout_s: float,
    is_running: Callable[[str], bool],
    *,
    is_timed: bool,
) -> list[tuple[Link, ProbeResult | None]]:
    """Return each link whose workers still run, with its result, or None if none came in time."""

    def still_matters(link: Link) -> bool:
        return is_running(link.prefill.name) and is_running(link.decode.name)

    deadline = time.monotonic() + _ANSWER_TIMEOUT_FACTOR * timeout_s
    results: dict[tuple[str, str], ProbeResult] = {}  # by the names of decode and prefill
    context = zmq.Context()
    try:
        readers = _send_probes(context, links, keys, timeout_s, is_timed)
        while time.monotonic() < deadline:
            if all(_key(link) in results for link in links if still_matters(link)):
                break
            readable, _, _ = zmq.select(list(readers), [], [], _POLL_INTERVAL_S)
            for socket in readable:
                for result in decode(socket.recv()):
                    assert isinstance(result, ProbeResult)
                    results[readers[socket], result.peer_name] = result
    finally:
        context.destroy(linger=0)
    return [(link, results.get(_key(link))) for link in links if still_matters(link)]


def _key(link: Link) -> tuple[str, str]:
    return link.decode.name, link.prefill.name


def _send_probes(
    context: "zmq.Context[zmq.Socket[bytes]]",
    links: list[Link],
    keys: Keys,
    timeout_s: float,
    is_timed: bool,
) -> dict["zmq.Socket[bytes]", str]:
    """Send each decode worker its probes, and return its name by the socket that leads to it."""
    # Several workers may be starting, and a sender would take over the name of another.
    sender = f"supervisor-{uuid.uuid4().hex}"
    sockets = {}
    for prefill, reader in links:
        if reader.name not in sockets:
            sockets[reader.name] = dial(context.socket(zmq.DEALER), sender, reader.endpoint, keys)
        assert prefill.peer_metadata
        sockets[reader.name].send(encode([Probe(prefill.peer_metadata, timeout_s, is_timed)]))
    return {socket: name for name, socket in sockets.items()}


def _describe_failure(link: Link, result: ProbeResult | None, timeout_s: float) -> str | None:
    if result is None:
        waited_s = _ANSWER_TIMEOUT_FACTOR * timeout_s
        return (
            f"{link.decode.name} has not reported its test read from {link.prefill.name} in "
            f"{waited_s:g} s. Either NIXL hangs, or this host cannot reach {link.decode.endpoint}. "
            "Open the workers' ports to it: cluster.port_range fixes them."
        )
    if result.error:
        return f"{link.decode.name} cannot read from {link.prefill.name}: {result.error}"
    return None
