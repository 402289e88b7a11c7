"""Recounts a worker's pages the slow way."""

from collections import Counter

from splitflash.engine.cache.pool import SCRATCH, PagePool
from splitflash.engine.spec import TARGET


def check_pages(worker):
    scheduler = worker.scheduler
    in_flight = {request for step, _ in worker.engine._in_flight for request in step.requests}
    owners = set(scheduler.admitted) | in_flight
    assert not any(request.tables or request.slot is not None for request in scheduler.waiting)
    slots = [request.slot for request in owners] + scheduler._free_slots
    assert sorted(slots) == list(range(scheduler.limits.max_running))

    pins = [*scheduler._pins]
    pins += [pin for _, pin in worker._quarantine.reads] if worker.route == "local" else []
    pins += [pin for step, _ in worker.engine._in_flight for pin in step.pins]
    for name, pool in scheduler.pages.pools.items():
        held = Counter(page for request in owners for page in request.tables[name].held)
        assert SCRATCH not in held
        if not isinstance(pool, PagePool):
            assert all(count == 1 for count in held.values()), "a ring has overtaken itself"
            continue
        pinned = Counter(page for pin in pins for page in pin.get(name, []))
        assert {page: n for page, n in enumerate(pool.holders) if n} == held + pinned
        cached = {entry.page for entry in scheduler.pages.cache.entries.values() if name == TARGET}
        unheld = set(range(1, pool.total + 1)) - set(held) - set(pinned)
        assert sorted(pool._free) == sorted(unheld - cached)
        assert set(pool._idle) == unheld & cached

        size = scheduler.limits.groups[name].page_size
        for request in owners:
            writable = request.tables[name].pages[request.computed // size :]
            assert not any(held[page] > 1 or page in cached for page in writable)
