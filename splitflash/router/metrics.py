"""This module exports Prometheus metrics.

Those that vLLM has keep its names and meanings, so that its dashboards work.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from splitflash.messages import TierName, TierStatus, WorkerStatus
from splitflash.router.dispatch.connection import WorkerConnection
from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.text.output_processor import ChoiceState

_SECONDS_BUCKETS = [
    round(scale * 10.0**power, 4) for power in range(-3, 3) for scale in (1, 1.5, 2.5, 4, 6)
]
_TOKENS_BUCKETS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]
_BYTES_BUCKETS = [4**power for power in range(6, 19)]
_REFUSAL_STATUSES = (400, 401, 403, 404, 405, 408, 409, 413, 429, 431, 500, 503)

DropReason = Literal["no_request", "reply_unread", "open_files"]

# Each row has a metric's type, its name, the field of `WorkerStatus` that it shows, and its help.
_PER_WORKER_METRICS = [
    (GaugeMetricFamily, "splitflash:worker_requests_running", "running", "Requests that run."),
    (GaugeMetricFamily, "splitflash:worker_requests_waiting", "waiting", "Requests that queue."),
    (GaugeMetricFamily, "splitflash:kv_pages_in_use", "pages_in_use", "Pages that are held."),
    (GaugeMetricFamily, "splitflash:kv_pages", "pages_total", "Pages in a worker's pools."),
    (GaugeMetricFamily, "splitflash:open_transfers", "open_transfers", "Hand-offs under way."),
    (CounterMetricFamily, "vllm:num_preemptions", "preemptions", "Requests preempted."),
    (CounterMetricFamily, "splitflash:fallbacks", "fallbacks", "Hand-offs given up to recompute."),
    (CounterMetricFamily, "splitflash:eager_steps", "eager_steps", "Steps without a CUDA graph."),
]
# Each is named for the field of `TierStatus` that it shows.
_TIER_METRICS = [
    (CounterMetricFamily, "hit_tokens", "Prompt tokens restored from a tier."),
    (CounterMetricFamily, "declined_tokens", "Prompt tokens that were faster to compute."),
    (CounterMetricFamily, "dropped_pages", "Pages that a tier did not get."),
    (CounterMetricFamily, "damaged_pages", "Entries that failed their check."),
    (GaugeMetricFamily, "unsaved_pages", "Pages that wait to be written."),
]
_PER_TIER_METRICS = [
    (CounterMetricFamily, "loaded_bytes", "Bytes loaded from a tier."),
    (CounterMetricFamily, "written_bytes", "Bytes written to a tier."),
    (GaugeMetricFamily, "used_bytes", "Bytes that a tier holds."),
]


class Metrics:
    """Records each prompt and each choice, and renders all metrics for /metrics."""

    def __init__(self, model_name: str, dispatcher: Dispatcher) -> None:
        self._model_name = model_name
        self.steps = StepMetrics(model_name)
        self._registry = CollectorRegistry()
        self._registry.register(_WorkerMetrics(model_name, dispatcher))
        self._registry.register(self.steps)

        self._time_to_first_token = self._histogram(
            "vllm:time_to_first_token_seconds", "Time from arrival to a choice's first token."
        )
        self._time_per_output_token = self._histogram(
            "vllm:request_time_per_output_token_seconds", "A choice's decode time for each token."
        )
        self._e2e_latency = self._histogram(
            "vllm:e2e_request_latency_seconds", "Time from arrival to a choice's last token."
        )
        self._queue_time = self._histogram(
            "vllm:request_queue_time_seconds", "Time that a prompt waited, admitted or not."
        )
        self._prefill_time = self._histogram(
            "vllm:request_prefill_time_seconds", "Time spent computing a prompt."
        )
        self._decode_time = self._histogram(
            "vllm:request_decode_time_seconds", "Time from a choice's first token to its last."
        )
        self._handoff_time = self._histogram(
            "splitflash:handoff_seconds", "Time from the end of prefill to the start of decode."
        )
        self._transfer_time = self._histogram(
            "vllm:nixl_xfer_time_seconds", "Time spent reading one prompt's pages."
        )
        self._transfer_size = self._histogram(
            "vllm:nixl_bytes_transferred", "Bytes read for one prompt.", _BYTES_BUCKETS
        )
        self._prompt_length = self._histogram(
            "vllm:request_prompt_tokens", "Tokens in a prompt.", _TOKENS_BUCKETS
        )
        self._output_length = self._histogram(
            "vllm:request_generation_tokens", "Tokens generated for a choice.", _TOKENS_BUCKETS
        )

        self._prompt_tokens = self._counter("vllm:prompt_tokens", "Tokens of prompts.")
        self._cache_queries = self._counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self._cache_hits = self._counter("vllm:prefix_cache_hits", "Prompt tokens found cached.")
        self._finished_choices = self._counter(
            "vllm:request_success", "Choices that have finished.", label="finished_reason"
        )
        self._transfer_bytes = self._counter(
            "splitflash:transfer_bytes", "Bytes of KV received.", label="group"
        )
        self._prompts = self._counter(
            "splitflash:prompts", "Prompts, by where they were computed.", label="route"
        )
        self._refusals = self._counter(
            "splitflash:requests_refused", "Requests that got an error status.", label="status"
        )
        self._dropped_connections = self._counter(
            "splitflash:connections_dropped", "Connections that the router cut.", label="reason"
        )
        # A series that begins at 1 would hide its first event from `rate`.
        for status in _REFUSAL_STATUSES:
            self._refusals.labels(model_name, str(status))
        for reason in get_args(DropReason):
            self._dropped_connections.labels(model_name, reason)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def record_refusal(self, status: int) -> None:
        self._refusals.labels(self._model_name, str(status)).inc()

    def record_dropped_connection(self, reason: DropReason) -> None:
        self._dropped_connections.labels(self._model_name, reason).inc()

    def record_first_token(self, choice: ChoiceState, arrived_at: float) -> None:
        self._time_to_first_token.observe(choice.first_token_at - arrived_at)
        self.steps.num_generated_tokens += len(choice.output.token_ids)

    def record_prompt(self, first_choice: ChoiceState) -> None:
        """Record how a prompt was computed. Call this once for all of its choices."""
        stats = first_choice.prefill_stats
        num_prompt_tokens = len(first_choice.job.prompt_token_ids)
        self._prompt_length.observe(num_prompt_tokens)
        self._prompt_tokens.inc(num_prompt_tokens)
        self._cache_queries.inc(num_prompt_tokens)
        self._cache_hits.inc(stats.cached_tokens)
        self._queue_time.observe(stats.queue_s)
        self._prefill_time.observe(stats.prefill_s)
        self._prompts.labels(self._model_name, stats.route).inc()
        if stats.target_bytes:
            self._handoff_time.observe(stats.handoff_s)
            self._transfer_time.observe(stats.transfer_s)
            self._transfer_size.observe(stats.target_bytes + stats.draft_bytes)
            self._transfer_bytes.labels(self._model_name, "target").inc(stats.target_bytes)
            self._transfer_bytes.labels(self._model_name, "draft").inc(stats.draft_bytes)

    def record_finish(self, choice: ChoiceState, arrived_at: float) -> None:
        num_output_tokens = len(choice.output.token_ids)
        decode_s = choice.last_token_at - choice.first_token_at
        self._finished_choices.labels(self._model_name, choice.output.finish_reason).inc()
        self._e2e_latency.observe(choice.last_token_at - arrived_at)
        self._decode_time.observe(decode_s)
        self._output_length.observe(num_output_tokens)
        if num_output_tokens > 1:
            self._time_per_output_token.observe(decode_s / (num_output_tokens - 1))

    def _histogram(
        self, name: str, help: str, buckets: Sequence[float] = _SECONDS_BUCKETS
    ) -> Histogram:
        family = Histogram(name, help, ["model_name"], buckets=buckets, registry=self._registry)
        return family.labels(self._model_name)

    def _counter(self, name: str, help: str, label: str | None = None) -> Counter:
        """Make a counter. With a further `label`, the caller gives both labels at each use."""
        if label:
            return Counter(name, help, ["model_name", label], registry=self._registry)
        family = Counter(name, help, ["model_name"], registry=self._registry)
        return family.labels(self._model_name)


class StepMetrics:
    """Counts decode steps in plain numbers, since the client library's locks would slow streams."""

    def __init__(self, model_name: str) -> None:
        self.num_generated_tokens = 0
        self._model_name = model_name
        self._num_gaps_by_bucket = [0] * (len(_SECONDS_BUCKETS) + 1)
        self._total_gap_s = 0.0
        self._num_steps_with_drafts = 0
        self._num_draft_tokens = 0
        self._num_accepted_by_position: list[int] = []

    def record(self, *, num_draft_tokens: int, num_new_tokens: int, gap_s: float) -> None:
        """Record one step of one choice. All its new tokens but the last are accepted drafts."""
        self._num_gaps_by_bucket[bisect.bisect_left(_SECONDS_BUCKETS, gap_s)] += 1
        self._total_gap_s += gap_s
        self.num_generated_tokens += num_new_tokens
        if num_draft_tokens:
            self._num_steps_with_drafts += 1
            self._num_draft_tokens += num_draft_tokens
        while len(self._num_accepted_by_position) < num_draft_tokens:
            self._num_accepted_by_position.append(0)
        for draft_position in range(num_new_tokens - 1):
            self._num_accepted_by_position[draft_position] += 1

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. The registry calls this at each scrape."""
        yield self._inter_token_latency()
        num_accepted_tokens = sum(self._num_accepted_by_position)
        for name, help, value in (
            ("vllm:generation_tokens", "Tokens generated.", self.num_generated_tokens),
            ("vllm:spec_decode_num_drafts", "Steps with drafts.", self._num_steps_with_drafts),
            ("vllm:spec_decode_num_draft_tokens", "Draft tokens verified.", self._num_draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", num_accepted_tokens),
        ):
            counter = CounterMetricFamily(name, help, labels=["model_name"])
            counter.add_metric([self._model_name], value)
            yield counter

        accepted_by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted, by draft position.",
            labels=["model_name", "position"],
        )
        for draft_position, count in enumerate(self._num_accepted_by_position):
            accepted_by_position.add_metric([self._model_name, str(draft_position)], count)
        yield accepted_by_position

    def _inter_token_latency(self) -> Metric:
        upper_bounds = [*map(str, _SECONDS_BUCKETS), "+Inf"]
        cumulative_counts = itertools.accumulate(self._num_gaps_by_bucket)
        histogram = HistogramMetricFamily(
            "vllm:inter_token_latency_seconds",
            "Time between two steps of a choice.",
            labels=["model_name"],
        )
        histogram.add_metric(
            [self._model_name],
            buckets=list(zip(upper_bounds, cumulative_counts, strict=True)),
            sum_value=self._total_gap_s,
        )
        return histogram


class _WorkerMetrics:
    """Exports what the workers last reported to the dispatcher."""

    def __init__(self, model_name: str, dispatcher: Dispatcher) -> None:
        self._model_name = model_name
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. The registry calls this at each scrape."""
        workers = self._dispatcher.workers
        for metric_type, name, status_field, help in _PER_WORKER_METRICS:
            family = metric_type(name, help, labels=["model_name", "worker", "role"])
            for worker in workers:
                value = getattr(worker.status, status_field)
                family.add_metric([self._model_name, worker.name, worker.role], value)
            yield family

        yield self._cache_group_usage(workers)
        yield from self._tier_metrics(workers)

        failovers = CounterMetricFamily(
            "splitflash:failovers", "Choices moved to another worker.", labels=["model_name"]
        )
        failovers.add_metric([self._model_name], self._dispatcher.num_failovers)
        yield failovers

        # A request that is being prefilled is on a decode worker too, so only those are counted.
        statuses = [worker.status for worker in workers if worker.role == "decode"]
        num_running = sum(status.running for status in statuses)
        num_waiting = sum(status.waiting for status in statuses) + self._dispatcher.num_waiting
        cache_usage = _fullest_group_usage(statuses)
        for name, help, value in (
            ("vllm:num_requests_running", "Choices that run.", num_running),
            ("vllm:num_requests_waiting", "Choices that queue, here or at decode.", num_waiting),
            ("vllm:kv_cache_usage_perc", "Share in use of decode's fullest group.", cache_usage),
        ):
            gauge = GaugeMetricFamily(name, help, labels=["model_name"])
            gauge.add_metric([self._model_name], value)
            yield gauge

    def _cache_group_usage(self, workers: list[WorkerConnection]) -> Metric:
        family = GaugeMetricFamily(
            "splitflash:kv_group_usage_perc",
            "Share of a cache group's pages in use, 0 to 1.",
            labels=["model_name", "worker", "role", "group"],
        )
        for worker in workers:
            for group, usage in worker.status.cache_groups.items():
                labels = [self._model_name, worker.name, worker.role, group]
                family.add_metric(labels, usage.pages_in_use / usage.pages_total)
        return family

    def _tier_metrics(self, workers: list[WorkerConnection]) -> Iterator[Metric]:
        labels = ["model_name", "worker", "role"]
        statuses = [
            ([self._model_name, worker.name, worker.role], worker.status.tiers or TierStatus())
            for worker in workers
        ]
        for metric_type, field, help in _TIER_METRICS:
            family = metric_type(f"splitflash:tier_{field}", help, labels=labels)
            for label_values, status in statuses:
                family.add_metric(label_values, getattr(status, field))
            yield family
        for metric_type, field, help in _PER_TIER_METRICS:
            family = metric_type(f"splitflash:tier_{field}", help, labels=[*labels, "tier"])
            for (label_values, status), tier in itertools.product(statuses, get_args(TierName)):
                family.add_metric([*label_values, tier], getattr(status, field).get(tier, 0))
            yield family


def _fullest_group_usage(statuses: list[WorkerStatus]) -> float:
    """Return the share in use, over all these workers, of the group that will run out first."""
    num_pages_in_use: defaultdict[str, int] = defaultdict(int)
    num_pages: defaultdict[str, int] = defaultdict(int)
    for status in statuses:
        for group, usage in status.cache_groups.items():
            num_pages_in_use[group] += usage.pages_in_use
            num_pages[group] += usage.pages_total
    return max((num_pages_in_use[group] / num_pages[group] for group in num_pages), default=0.0)
