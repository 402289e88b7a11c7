"""Prometheus metrics. Those that vLLM has keep its names and meanings, so its dashboards work."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from splitflash.router.dispatch.dispatcher import Dispatcher
from splitflash.router.text.answer import Answer

_SECONDS = [
    round(scale * 10.0**power, 4) for power in range(-3, 3) for scale in (1, 1.5, 2.5, 4, 6)
]
_TOKENS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]
_BYTES = [4**power for power in range(6, 19)]

# By name: the help text, and the field of a worker's status.
_WORKER_GAUGES = {
    "splitflash:worker_requests_running": ("Requests that a worker has admitted.", "running"),
    "splitflash:kv_pages_in_use": ("Pages that requests and transfers hold.", "pages_in_use"),
    "splitflash:kv_pages": ("Pages in a worker's pools.", "pages_total"),
    "splitflash:open_transfers": ("Hand-offs under way.", "open_transfers"),
}
_WORKER_COUNTERS = {
    "vllm:num_preemptions": ("Requests whose pages were taken back.", "preemptions"),
    "splitflash:fallbacks": ("Hand-offs given up for a recompute.", "fallbacks"),
    "splitflash:eager_steps": ("Decode steps that no CUDA graph could serve.", "eager_steps"),
}


class StepTally:
    """What is counted for every chunk. The client library's locks would slow the streams."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._gaps, self._gaps_s = [0] * (len(_SECONDS) + 1), 0.0
        self.tokens = self._blocks = self._drafts = 0
        self._by_slot: list[int] = []

    def add(self, drafts: int, tokens: int, gap_s: float) -> None:
        self._gaps[bisect.bisect_left(_SECONDS, gap_s)] += 1
        self._gaps_s += gap_s
        self.tokens += tokens
        self._blocks += drafts > 0
        self._drafts += drafts
        self._by_slot += [0] * (drafts - len(self._by_slot))
        for slot in range(tokens - 1):
            self._by_slot[slot] += 1

    def collect(self) -> Iterator[Metric]:
        labels, values = ["model_name"], [self._model_name]
        gaps = HistogramMetricFamily(
            "vllm:inter_token_latency_seconds", "Between an answer's steps.", labels=labels
        )
        bounds = [*map(str, _SECONDS), "+Inf"]
        gaps.add_metric(
            values, list(zip(bounds, itertools.accumulate(self._gaps), strict=True)), self._gaps_s
        )
        yield gaps
        for name, help, value in (
            ("vllm:generation_tokens", "Tokens of answers.", self.tokens),
            ("vllm:spec_decode_num_drafts", "Blocks verified.", self._blocks),
            ("vllm:spec_decode_num_draft_tokens", "Drafts verified.", self._drafts),
            ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted.", sum(self._by_slot)),
        ):
            counter = CounterMetricFamily(name, help, labels=labels)
            counter.add_metric(values, value)
            yield counter
        by_slot = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafts accepted, by slot.",
            labels=[*labels, "position"],
        )
        for slot, count in enumerate(self._by_slot):
            by_slot.add_metric([*values, str(slot)], count)
        yield by_slot


class Metrics:
    def __init__(self, model_name: str, dispatcher: Dispatcher) -> None:
        self._model_name, self._dispatcher = model_name, dispatcher
        self._registry = registry = CollectorRegistry()
        self.steps = StepTally(model_name)
        registry.register(self)
        registry.register(self.steps)

        def counter(name: str, help: str, *labels: str) -> Counter:
            family = Counter(name, help, ["model_name", *labels], registry=registry)
            return family if labels else family.labels(model_name)

        def histogram(name: str, help: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            family = Histogram(name, help, ["model_name"], buckets=buckets, registry=registry)
            return family.labels(model_name)

        self._ttft = histogram("vllm:time_to_first_token_seconds", "From a request's arrival.")
        self._per_token = histogram(
            "vllm:request_time_per_output_token_seconds", "An answer's decode time for each token."
        )
        self._latency = histogram("vllm:e2e_request_latency_seconds", "To an answer's end.")
        self._queue = histogram("vllm:request_queue_time_seconds", "Waiting for admission.")
        self._prefill = histogram("vllm:request_prefill_time_seconds", "Computing a prompt.")
        self._decode = histogram("vllm:request_decode_time_seconds", "From first to last token.")
        self._handoff = histogram("splitflash:handoff_seconds", "What prefill did not hide.")
        self._reading = histogram("vllm:nixl_xfer_time_seconds", "Reading one prompt's pages.")
        self._size = histogram("vllm:nixl_bytes_transferred", "Of one prompt's pages.", _BYTES)
        self._prompt_size = histogram("vllm:request_prompt_tokens", "Of a prompt.", _TOKENS)
        self._answer_size = histogram("vllm:request_generation_tokens", "Of an answer.", _TOKENS)

        self._prompt_tokens = counter("vllm:prompt_tokens", "Tokens of prompts.")
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up.")
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found cached.")
        self._finished = counter("vllm:request_success", "Answers ended.", "finished_reason")
        self._bytes = counter("splitflash:transfer_bytes", "KV received.", "group")
        self._routes = counter("splitflash:prompts", "Prompts, by who computed them.", "route")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def first_token(self, answer: Answer, seconds: float, *, counts_prompt: bool) -> None:
        self._ttft.observe(seconds)
        self.steps.tokens += len(answer.whole.token_ids)
        if not counts_prompt:
            return
        prefill_stats, length = answer.prefill_stats, len(answer.job.prompt_token_ids)
        self._prompt_size.observe(length)
        self._prompt_tokens.inc(length)
        self._queries.inc(length)
        self._hits.inc(prefill_stats.cached_tokens)
        self._queue.observe(prefill_stats.queue_s)
        self._prefill.observe(prefill_stats.prefill_s)
        self._routes.labels(self._model_name, prefill_stats.route).inc()
        if prefill_stats.target_bytes:
            self._handoff.observe(prefill_stats.handoff_s)
            self._reading.observe(prefill_stats.transfer_s)
            self._size.observe(prefill_stats.target_bytes + prefill_stats.draft_bytes)
            self._bytes.labels(self._model_name, "target").inc(prefill_stats.target_bytes)
            self._bytes.labels(self._model_name, "draft").inc(prefill_stats.draft_bytes)

    def finish(self, answer: Answer, seconds: float) -> None:
        tokens, decode_s = len(answer.whole.token_ids), answer.last_at - answer.first_at
        self._finished.labels(self._model_name, answer.whole.finish_reason).inc()
        self._latency.observe(seconds)
        self._decode.observe(decode_s)
        self._answer_size.observe(tokens)
        if tokens > 1:
            self._per_token.observe(decode_s / (tokens - 1))

    def collect(self) -> Iterator[Metric]:
        """What the workers last reported."""
        links, labels = self._dispatcher.links, ["model_name", "worker", "role"]
        kinds = ((GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS))
        for kind, table in kinds:
            for name, (help, field) in table.items():
                family = kind(name, help, labels=labels)
                for link in links:
                    names = [self._model_name, link.address.name, link.address.role]
                    family.add_metric(names, getattr(link.status, field))
                yield family

        failovers = CounterMetricFamily(
            "splitflash:failovers", "Answers moved to another worker.", labels=labels[:1]
        )
        failovers.add_metric([self._model_name], self._dispatcher.failovers)
        yield failovers

        # Every request passes through a decode worker, so these count each once.
        decoders = [link.status for link in links if link.address.role == "decode"]
        usage = sum(s.pages_in_use for s in decoders) / max(1, sum(s.pages_total for s in decoders))
        for name, help, value in (
            ("vllm:num_requests_running", "Admitted.", sum(s.running for s in decoders)),
            ("vllm:num_requests_waiting", "Not yet admitted.", sum(s.waiting for s in decoders)),
            ("vllm:kv_cache_usage_perc", "Of the decode pools, from 0 to 1.", usage),
        ):
            gauge = GaugeMetricFamily(name, help, labels=["model_name"])
            gauge.add_metric([self._model_name], value)
            yield gauge
