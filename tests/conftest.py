import functools
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

from tests.support import checkpoints, families, mtp, oracles

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are tiny, and servers share the cores
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests with real servers take turns in one process, while another runs all the rest."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("e2e" if "e2e" in item.path.parts else "rest"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama, a drafter trained for it, the settings that serve both, and REF."""
    folder = tmp_path_factory.mktemp("tiny")
    target = checkpoints.save_target(folder / "target")
    drafter = checkpoints.make_drafter(target)
    checkpoints.train_drafter(drafter, target)
    drafter.save_pretrained(folder / "drafter")
    reference = functools.cache(functools.partial(oracles.greedy, target))
    return SimpleNamespace(
        target=target,
        drafter=drafter,
        model=str(folder / "target"),
        draft=str(folder / "drafter"),
        settings={
            "model": str(folder / "target"),
            "speculative.model": str(folder / "drafter"),
            "kv_cache.page_size": 16,
            "kv_cache.max_tokens": 2048,
        },
        ref=lambda prompt, count: reference(tuple(prompt), count),
    )


@pytest.fixture(scope="session")
def glm(tiny, tmp_path_factory):
    """A random GLM with experts, whose MTP layer has been overfitted to it."""
    folder = tmp_path_factory.mktemp("glm")
    target = mtp.save_with_mtp(folder)
    reference = functools.cache(functools.partial(oracles.greedy, target))
    own = {"speculative.model": "mtp", "speculative.num_speculative_tokens": 3}
    return SimpleNamespace(
        target=target,
        model=str(folder),
        settings=tiny.settings | own | {"model": str(folder)},
        ref=lambda prompt, count: reference(tuple(prompt), count),
    )


@pytest.fixture(scope="session")
def settings_for(tiny, tmp_path_factory, request):
    """The settings that serve the tiny model with a drafter of a family, at K = 3. MTP has GLM."""
    folder, samples = tmp_path_factory.mktemp("families"), functools.cache(families.corpus)

    @functools.cache
    def settings(family):
        if family == "dflash":
            return tiny.settings
        if family == "mtp":
            return request.getfixturevalue("glm").settings
        if family == "draft_model":
            families.save_small_model(tiny.target, folder / family)
        else:
            families.train(family, tiny.model, samples(tiny.target), folder / family)
        own = {"speculative.model": str(folder / family), "speculative.num_speculative_tokens": 3}
        return tiny.settings | own

    return settings
