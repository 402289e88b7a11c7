"""Recounts a worker's request slots and pages the slow way."""

from collections import Counter

from splitflash.engine.cache.pool import SCRATCH_PAGE


def check_pages(worker):
    scheduler = worker.scheduler
    steps = [step for step, _ in worker.engine._in_flight]
    owners = set(scheduler.running)
    for step in steps:
        owners.update(step.decoding, step.prefilling)

    for request in scheduler.waiting:
        assert not request.block_tables and request.slot is None
    slots = [request.slot for request in owners] + scheduler._free_slots
    assert sorted(slots) == list(range(scheduler.limits.max_running))

    pins = [*scheduler._pending_pins, *(pages for step in steps for pages in step.pinned_pages)]
    if worker.route == "local":
        pins += [pages for _, pages in worker._quarantine.reads]
    if tiers := scheduler.tiers:
        tasks = [tiers._save, *(load.task for load in tiers._loads)]
        pins += [task.pinned_pages for task in tasks if task]
        loading = [load.request for load in tiers._loads]
        assert set(tiers._searches) <= {*scheduler.waiting, *loading}
    for name, manager in scheduler.kv_cache.managers.items():
        held = Counter(page_id for request in owners for page_id in request.held_pages[name])
        assert SCRATCH_PAGE not in held
        if manager.spec.is_arena:
            assert all(count == 1 for count in held.values()), "a ring has overtaken itself"
            continue
        pinned = Counter(page_id for pages in pins for page_id in pages.get(name, []))
        entries = manager.prefix_cache.entries if manager.prefix_cache else {}
        cached = {entry.page_id for entry in entries.values()}
        _check_pool(manager.pool, held + pinned, cached)
        if manager.spec.holds_states:
            assert manager._unwritten_snapshots <= set(held) - cached

        for request in owners:
            table = request.block_tables[name]
            if manager.spec.holds_states:
                assert held[table.page_ids[0]] == 1 and table.page_ids[0] not in cached
                continue
            # The pages from here on may still be written, by a step or by a read.
            num_full_pages = request.num_computed_tokens // manager.page_size
            writable = table.page_ids[max(num_full_pages, table.first_new_index) :]
            assert not any(held[page_id] > 1 or page_id in cached for page_id in writable)


def _check_pool(pool, references, cached):
    assert {page_id: count for page_id, count in enumerate(pool.ref_counts) if count} == references
    unreferenced = set(range(1, pool.num_pages + 1)) - set(references)
    assert sorted(pool._free) == sorted(unreferenced - cached)
    assert set(pool._evictable) == unreferenced & cached
