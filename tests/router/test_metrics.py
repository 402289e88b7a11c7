"""The gauges that follow the workers' status say which queue and which cache group is full."""

from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from splitflash.messages import PageUsage, TierStatus, WorkerStatus
from splitflash.router.metrics import Metrics


def part_of(sample):
    return sample.labels.get("group") or sample.labels.get("tier")


def scrape(**statuses):
    """Return each value by its name, worker, and group or tier. A worker is named for its role."""
    workers = [
        SimpleNamespace(name=name, role=name.rstrip("01"), status=status)
        for name, status in statuses.items()
    ]
    dispatcher = SimpleNamespace(workers=workers, num_failovers=0, num_waiting=0)
    text = Metrics("model", dispatcher).render().decode()
    return {
        (sample.name, sample.labels.get("worker"), part_of(sample)): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_cache_usage_is_that_of_the_fullest_group():
    values = scrape(
        prefill0=WorkerStatus(cache_groups={"target": PageUsage(10, 10)}),
        decode0=WorkerStatus(cache_groups={"target": PageUsage(9, 10), "draft": PageUsage(1, 100)}),
        decode1=WorkerStatus(cache_groups={"target": PageUsage(7, 10), "draft": PageUsage(1, 100)}),
    )
    assert values["vllm:kv_cache_usage_perc", None, None] == 0.8
    assert values["splitflash:kv_group_usage_perc", "decode0", "target"] == 0.9
    assert values["splitflash:kv_group_usage_perc", "decode0", "draft"] == 0.01


def test_a_queue_at_prefill_is_told_apart_from_one_at_decode():
    values = scrape(prefill0=WorkerStatus(running=1, waiting=5), decode0=WorkerStatus(running=6))
    assert values["splitflash:worker_requests_waiting", "prefill0", None] == 5
    assert values["vllm:num_requests_waiting", None, None] == 0


def test_tiers_are_told_apart_and_a_worker_without_any_shows_zeros():
    tiers = TierStatus(hit_tokens=64, loaded_bytes={"disk": 9})
    values = scrape(prefill0=WorkerStatus(tiers=tiers), decode0=WorkerStatus())
    assert values["splitflash:tier_hit_tokens_total", "prefill0", None] == 64
    assert values["splitflash:tier_loaded_bytes_total", "prefill0", "disk"] == 9
    assert values["splitflash:tier_loaded_bytes_total", "prefill0", "host"] == 0
    assert values["splitflash:tier_hit_tokens_total", "decode0", None] == 0
