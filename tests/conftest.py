"""Sets up every test run, and provides the tiny models that most tests share."""

import functools
import os
from types import SimpleNamespace

import pytest
import torch
import transformers
from dflash.model import DFlashDraftModel
from filelock import FileLock
from hypothesis import HealthCheck, settings

from splitflash.engine.runner import loader
from tests.support import checkpoints, families, mtp, muse_spark, oracles

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are tiny, and other test processes need the other cores
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Count a skip as a failure.")


def pytest_configure(config):
    """Confine each xdist worker, and the servers that it starts, to one pair of cores.

    A server sizes its thread pools by the cores that it may use. Unconfined, the servers of many
    xdist workers would each claim the whole machine, and starve one another.
    """
    if not hasattr(config, "workerinput"):
        return
    worker_index = int(config.workerinput["workerid"].removeprefix("gw"))
    cores = sorted(os.sched_getaffinity(0))
    first = worker_index // 2 * 2
    os.sched_setaffinity(0, {cores[first % len(cores)], cores[(first + 1) % len(cores)]})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send all tests that share a running server to one xdist worker, so that it starts once."""
    for item in items:
        for fixture_name in ("server", "failover_server"):
            if fixture_name in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group(fixture_name))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Apply --fail-on-skip, with which CI makes sure that a missing tool hides no suite."""
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def _no_trim_after_loading():
    """Keep the loader from trimming this process's heap, which could take a minute each time.

    UCX reports every released range to each NIXL agent that earlier tests have left behind.
    A real worker has no agent yet when it loads.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader, "trim_heap", lambda: None)
        yield


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Give a function that fills a named folder once in a test run, for all xdist workers."""
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent

    def build(name, fill):
        folder = run_folder / f"shared-{name}"
        done = run_folder / f"shared-{name}.done"
        with FileLock(run_folder / f"shared-{name}.lock"):
            if not done.exists():
                folder.mkdir(exist_ok=True)
                fill(folder)
                done.touch()
        return folder

    return build


def load_target(folder):
    """Load a checkpoint with transformers, as an oracle that no test trains."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def greedy_reference(target):
    """Return `ref(prompt, num_tokens)`, which gives transformers' greedy token ids."""
    cached = functools.cache(functools.partial(oracles.greedy, target))
    return lambda prompt, num_tokens: cached(tuple(prompt), num_tokens)


@pytest.fixture(scope="session")
def tiny(build_once):
    """Give a random Llama with a DFlash drafter that was trained for it.

    `target` and `drafter` are the oracles' modules, `model` and `draft` are their folders,
    `settings` serves both, and `ref` gives the expected greedy answer.
    """
    return target_with_dflash(build_once, "llama")


@pytest.fixture(scope="session")
def hybrid(build_once):
    """Give a random Qwen3.5, which has recurrent state, in the form of `tiny`."""
    return target_with_dflash(build_once, "qwen3_5_text", **checkpoints.DELTA_NET)


def target_with_dflash(build_once, family, **config):
    def fill(folder):
        target = checkpoints.save_target(folder / "target", family, **config)
        drafter = checkpoints.make_drafter(target)
        checkpoints.train_drafter(drafter, target)
        drafter.save_pretrained(folder / "drafter")

    folder = build_once(family, fill)
    target = load_target(folder / "target")
    return SimpleNamespace(
        target=target,
        drafter=DFlashDraftModel.from_pretrained(folder / "drafter"),
        model=str(folder / "target"),
        draft=str(folder / "drafter"),
        settings={
            "model": str(folder / "target"),
            "speculative.model": str(folder / "drafter"),
            "kv_cache.page_size": 16,
            "kv_cache.max_tokens": 2048,
        },
        ref=greedy_reference(target),
    )


@pytest.fixture(scope="session")
def glm(tiny, build_once):
    """Give a random GLM with experts and an overfitted MTP layer, in the form of `tiny`."""
    folder = build_once("glm", mtp.save_with_mtp)
    target = load_target(folder)
    overrides = {
        "model": str(folder),
        "speculative.model": "mtp",
        "speculative.num_speculative_tokens": 3,
    }
    return SimpleNamespace(
        target=target,
        model=str(folder),
        settings=tiny.settings | overrides,
        ref=greedy_reference(target),
    )


@pytest.fixture(scope="session")
def muse_spark_settings(build_once):
    """Give the settings of deploy/topologies/muse-spark-gpu.yaml, with tiny models on a CPU."""
    return muse_spark.settings(build_once("muse-spark", muse_spark.save))


@pytest.fixture(scope="session")
def settings_for(tiny, build_once, request):
    """Give a function from a drafter family to settings that serve it, with 3 draft tokens.

    The target is `tiny`, except that MTP needs `glm`.
    """
    corpus = functools.cache(families.corpus)

    def save_drafter(family, folder):
        if family == "draft_model":
            families.save_small_model(tiny.target, folder)
        else:
            families.train(family, tiny.model, corpus(tiny.target), folder)

    @functools.cache
    def settings_of(family):
        if family == "dflash":
            return tiny.settings
        if family == "mtp":
            return request.getfixturevalue("glm").settings
        folder = build_once(family, functools.partial(save_drafter, family))
        overrides = {"speculative.model": str(folder), "speculative.num_speculative_tokens": 3}
        return tiny.settings | overrides

    return settings_of
