"""Runs `splitflash plan`: it checks the input, starts and measures the workers, and then plans."""

import itertools
import logging
import os
import random
import statistics

from splitflash.assembly.deployment import Deployment, resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.served_model import served_model
from splitflash.bench.load_generator import Prompt
from splitflash.bench.plan import measure
from splitflash.bench.plan.driver import Driver
from splitflash.bench.plan.jobs import Workload, workload_jobs
from splitflash.bench.plan.output import show_plan
from splitflash.bench.plan.profile import DecodeCost, Profile, PromptPath, Traffic
from splitflash.bench.plan.quiet import without_request_logs
from splitflash.bench.plan.router_cost import measure_router
from splitflash.bench.plan.search import Goal, Planner
from splitflash.bench.plan.simulation import Cluster
from splitflash.bench.plan.topology import WorkerShape
from splitflash.bench.report import Report
from splitflash.cluster.ray_instance import ray_instance
from splitflash.cluster.worker_pool import WorkerPool
from splitflash.config.load import override
from splitflash.config.schema import Config, KVCache, RoleName, Settings
from splitflash.messages import Job
from splitflash.router.text.served_model import ServedModel
from splitflash.wire import Keys

log = logging.getLogger(__name__)

_MAX_DEFAULT_THREADS = 16  # as in a server


def run_plan(config: Config, workload: Workload, goal: Goal, report: Report) -> bool:
    """Measure, plan and report. Return whether any topology meets the goal."""
    config = measured_config(config)
    models = find_models(config)
    # This makes every refusal that needs no weights, before they are downloaded.
    workload_jobs(served_model(config, models, resolve(config, models)), workload)
    models.download()

    keys = Keys.generate()
    log.info("Starting Ray")
    with (
        without_request_logs(),
        ray_instance(config.cluster.ray_address),
        WorkerPool(config, models, keys) as pool,
    ):
        model = served_model(config, models, pool.deployment)
        shapes = _worker_shapes(config, pool.deployment)
        profile = _measure(config, keys, pool, model, workload, shapes["decode"])

    log.info("Simulating")
    planner = Planner(Cluster(profile, shapes, config.router), goal)
    method = {"model": config.model, "prompts": len(workload.prompts)} | workload.fields
    return show_plan(planner, report, method) is not None


def measured_config(config: Config) -> Config:
    """Return the settings for one worker of each role."""
    settings: Settings = {"decode.replicas": 1, "prefill.replicas": min(config.prefill.replicas, 1)}
    num_ranks = sum(config.role(role).tensor_parallel for role in config.roles)
    num_threads = min(max(1, len(os.sched_getaffinity(0)) // num_ranks), _MAX_DEFAULT_THREADS)
    for role in config.roles:
        # A server's workers may share a small host's cores. A plan's workers each have their own.
        if not config.role(role).threads and not config.cluster.ray_address:
            settings[f"{role}.threads"] = num_threads
        # An earlier run's pages would pass for prefix hits, and ours would crowd a server's out.
        settings[f"{role}.kv_cache.disk_path"] = None
        settings[f"{role}.kv_cache.disk_gib"] = KVCache().disk_gib  # or it would be called idle
    return override(config, settings)


def _worker_shapes(config: Config, deployment: Deployment) -> dict[RoleName, WorkerShape]:
    return {
        role: WorkerShape(
            limits=spec.limits,
            pools=spec.cache.pools,
            device=spec.device,
            num_ranks=spec.world_size,
            num_threads=config.role(role).threads,
        )
        for role, spec in deployment.engines.items()
    }


def _measure(
    config: Config,
    keys: Keys,
    pool: WorkerPool,
    model: ServedModel,
    workload: Workload,
    decode_shape: WorkerShape,
) -> Profile:
    deployment = pool.deployment
    jobs = workload_jobs(model, workload)
    usual_prompt = _usual_prompt(model, workload, jobs)
    random.Random(0).shuffle(jobs)  # a file is often sorted by topic
    has_prefill = "prefill" in config.roles

    with Driver(pool.first_workers, keys, config.cluster.stall_timeout_s) as driver:
        log.info("Answering some of the prompts")
        answers = measure.collect_answers(driver, jobs)
        traffic = Traffic(
            prompt_lens=[len(job.prompt_token_ids) for job in jobs],
            answer_lens=[len(answer.token_ids) for answer in answers],
            num_cached_tokens=statistics.median_low(each.num_cached_tokens for each in answers),
        )

        log.info("Timing decode steps")
        wave_sizes = measure.choose_wave_sizes(decode_shape.max_requests(traffic.mean_total_len))

        def time_decode(*, with_handoff: bool) -> DecodeCost:
            source = measure.decoding_jobs(answers, deployment.max_length, from_start=with_handoff)
            steps = []
            for size in wave_sizes:
                wave = list(itertools.islice(source, size))
                steps += measure.time_wave(driver, wave, with_handoff=with_handoff)
            return DecodeCost.fit(steps)

        decode = decode_after_handoff = time_decode(with_handoff=False)
        has_drafter = deployment.engines["decode"].drafter is not None
        if has_prefill and has_drafter and deployment.draft_transfer == "off":
            decode_after_handoff = time_decode(with_handoff=True)

        # These come last, because they evict the user's prompts from the prefix cache.
        log.info("Timing prompts")
        max_batch_tokens = decode_shape.limits.max_batch_tokens
        max_prompt = min(deployment.max_prompt, deployment.max_length - 2)
        lengths = measure.choose_prompt_lens(jobs, max_batch_tokens, max_prompt)
        timed = measure.time_prompts(driver, jobs, lengths, has_prefill=has_prefill)
        paths = {
            role: PromptPath.fit(prompts, _chunk_size(deployment, role))
            for role, prompts in timed.items()
        }

    log.info("Timing the router")
    (decode_worker,) = [worker for worker in pool.first_workers if worker.role == "decode"]
    router = measure_router(config, keys, decode_worker, model, usual_prompt, workload.max_tokens)
    return Profile(
        traffic=traffic,
        local=paths["decode"],
        handoff=paths.get("prefill"),
        decode=decode,
        decode_after_handoff=decode_after_handoff,
        router=router,
    )


def _usual_prompt(model: ServedModel, workload: Workload, jobs: list[Job]) -> Prompt:
    """Return the prompt of median length, in the form that `LoadGenerator` sends."""
    by_length = sorted(range(len(jobs)), key=lambda index: len(jobs[index].prompt_token_ids))
    index = by_length[len(jobs) // 2]
    if model.tokenizer.can_chat:
        return workload.prompts[index].prompt
    return jobs[index].prompt_token_ids


def _chunk_size(deployment: Deployment, role: RoleName) -> int:
    limits = deployment.engines[role].limits
    return min(limits.prefill_chunk, limits.max_batch_tokens)
