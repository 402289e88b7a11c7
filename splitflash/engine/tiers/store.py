"""Moves one rank's pages between its KV cache and its tiers, on threads beside the steps."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.tiers.disk import TIMEOUT_S, DiskTier
from splitflash.engine.tiers.files import FORMAT_VERSION, DamagedEntryError
from splitflash.engine.tiers.host import HostTier
from splitflash.engine.tiers.identity import pool_identities
from splitflash.messages import TierName

log = logging.getLogger(__name__)

_MIN_BYTES_PER_S = 20e6  # a task that is slower than this, after `TIMEOUT_S`, is given up


@dataclass(frozen=True, slots=True)
class TierPage:
    """Pairs a page of the KV cache with its entry in the tiers, which has all its pool's groups."""

    pool: str
    page_hash: bytes  # as in the prefix cache
    page_id: int


@dataclass(frozen=True, slots=True)
class TierTask:
    """Says which pages to move. They stay pinned until it ends, and every rank moves its part."""

    kind: Literal["save", "load"]
    pages: list[TierPage]


@dataclass
class TaskResult:
    failed: set[int] = field(default_factory=set)  # as indices into the task's pages
    num_damaged: int = 0
    num_bytes: dict[TierName, int] = field(default_factory=dict)  # that were moved
    seconds: dict[TierName, float] = field(default_factory=dict)  # that a load took

    def add(self, other_rank: "TaskResult") -> None:
        """Take in another rank's result. Ranks work side by side, so times do not add up."""
        self.failed |= other_rank.failed
        self.num_damaged += other_rank.num_damaged
        self.num_bytes = dict(Counter(self.num_bytes) + Counter(other_rank.num_bytes))
        for tier, seconds in other_rank.seconds.items():
            self.seconds[tier] = max(seconds, self.seconds.get(tier, 0))

    def count(self, tier: TierName, num_bytes: int, seconds: float = 0.0) -> None:
        self.num_bytes[tier] = self.num_bytes.get(tier, 0) + num_bytes
        self.seconds[tier] = self.seconds.get(tier, 0) + seconds


StartTask = Callable[[TierTask], Future[TaskResult]]


class PageStore:
    """Owns one rank's tiers. Loads have a thread of their own, so none waits behind a write."""

    def __init__(self, runner: ModelRunner, host_bytes: int, disk_path: Path | None) -> None:
        spec = runner.spec
        self.host = HostTier(host_bytes // spec.world_size) if host_bytes else None
        self.disk = DiskTier(disk_path, spec.tiers.disk_bytes) if disk_path else None
        self.loader: Executor = ThreadPoolExecutor(1, thread_name_prefix="tier-loads")
        self.saver: Executor = ThreadPoolExecutor(1, thread_name_prefix="tier-saves")

        self._device = runner.device
        self.world_size = spec.world_size
        self._identities = pool_identities(runner)
        # Each group's tensor is seen as [page, byte].
        self._groups = {
            pool.name: [runner.caches[g.name].flatten(1).view(torch.uint8) for g in pool.groups]
            for pool in spec.cache.pools
        }
        self._has_warned_of_damage = False
        if self.disk:
            self.disk.tidy()

    def page_bytes(self, pool: str) -> int:
        """Return the size of this rank's part of a page, over all groups of the pool."""
        return sum(group.shape[1] for group in self._groups[pool])

    def used_bytes(self) -> dict[TierName, int]:
        """Return what the whole worker has in host memory, and what all have in the folder."""
        return {
            "host": self.host.used_bytes * self.world_size if self.host else 0,
            "disk": self.disk.files.budget.used_bytes if self.disk else 0,
        }

    def find(self, pool: str, page_hashes: list[bytes]) -> list[TierName | None]:
        """Return the fastest tier that has each page. It waits for the disk."""
        keys = [self._key(pool, page_hash) for page_hash in page_hashes]
        tier_by_key: dict[bytes, TierName] = {}
        if self.host:
            tier_by_key = {key: "host" for key in keys if self.host.get(key) is not None}
        if self.disk and (others := [key for key in keys if key not in tier_by_key]):
            tier_by_key |= dict.fromkeys(self.disk.touch(others), "disk")
        return [tier_by_key.get(key) for key in keys]

    def start(self, task: TierTask) -> Future[TaskResult]:
        if task.kind == "save":
            return self.saver.submit(self._save, task.pages)
        return self.loader.submit(self._load, task.pages)

    def _save(self, pages: list[TierPage]) -> TaskResult:
        """Write each page to the tiers that lack it, and count it as just used in the others."""
        result = TaskResult()
        keys = [self._key(page.pool, page.page_hash) for page in pages]
        deadline = self._deadline(pages)
        on_disk = self.disk.touch(keys) if self.disk else set()
        for index, (page, key) in enumerate(zip(pages, keys, strict=True)):
            content = self.host.get(key) if self.host else None
            if self.host and content is None:
                content = self._download(page)
                if self.host.put(key, content):
                    result.count("host", content.nbytes)
                else:
                    result.failed.add(index)
            if not self.disk or key in on_disk:
                continue
            if time.perf_counter() > deadline:
                result.failed.add(index)
                continue
            content = self._download(page) if content is None else content
            was_written = self.disk.write(key, content)
            if was_written:
                result.count("disk", content.nbytes)
            elif was_written is None:
                result.failed.add(index)
        return result

    def _load(self, pages: list[TierPage]) -> TaskResult:
        """Load all that can be loaded. It goes on past a damaged entry, to delete any others."""
        result = TaskResult(failed=set(range(len(pages))))
        deadline = self._deadline(pages)
        for index, page in enumerate(pages):
            started_at = time.perf_counter()
            if started_at > deadline:
                break
            try:
                tier = self._load_page(page)
            except DamagedEntryError as error:
                result.num_damaged += 1
                self._warn_of_damage(error)
                continue
            if tier:
                result.failed.remove(index)
                result.count(tier, self.page_bytes(page.pool), time.perf_counter() - started_at)
        return result

    def _deadline(self, pages: list[TierPage]) -> float:
        """Return when a task that starts now gives up. Requests may wait for the pages it pins."""
        num_bytes = sum(self.page_bytes(page.pool) for page in pages)
        return time.perf_counter() + TIMEOUT_S + num_bytes / _MIN_BYTES_PER_S

    def _load_page(self, page: TierPage) -> TierName | None:
        key = self._key(page.pool, page.page_hash)
        if self.host and (content := self.host.get(key)) is not None:
            self._upload(content, page)
            return "host"
        # The disk never writes to the KV cache itself. A read that hangs could do so at any time.
        content = self._new_buffer(page)
        if self.disk and self.disk.read(key, content):
            self._upload(content, page)
            return "disk"
        return None

    def _download(self, page: TierPage) -> Tensor:
        content = self._new_buffer(page)
        in_cache, in_content = self._parts(page, content)
        self._device.copy_beside_steps(sources=in_cache, destinations=in_content)
        return content

    def _upload(self, content: Tensor, page: TierPage) -> None:
        in_cache, in_content = self._parts(page, content)
        self._device.copy_beside_steps(sources=in_content, destinations=in_cache)

    def _parts(self, page: TierPage, content: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return each group's bytes in the KV cache, and their places in the entry's content."""
        in_cache = [group[page.page_id] for group in self._groups[page.pool]]
        return in_cache, list(content.split([len(part) for part in in_cache]))

    def _new_buffer(self, page: TierPage) -> Tensor:
        return torch.empty(self.page_bytes(page.pool), dtype=torch.uint8)

    def _key(self, pool: str, page_hash: bytes) -> bytes:
        return hashlib.sha256(bytes([FORMAT_VERSION]) + self._identities[pool] + page_hash).digest()

    def _warn_of_damage(self, error: DamagedEntryError) -> None:
        if not self._has_warned_of_damage:
            self._has_warned_of_damage = True
            log.warning(
                "The disk tier's file %s is damaged, so its tokens are computed again. Any more "
                "such files show only in the metrics.",
                error,
            )
