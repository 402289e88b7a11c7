"""A Ray that lacks one of the private names that we replace is refused before it starts."""

import sys
import tomllib
from pathlib import Path

import pytest
import ray

from splitflash.cluster.ray_instance import (
    PATCHED_NAMES,
    SUPPORTED_RAY,
    check_patched_names,
    ray_instance,
)
from splitflash.errors import SetupError


@pytest.fixture(autouse=True)
def ray_never_starts(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))


@pytest.mark.parametrize("name", PATCHED_NAMES)
def test_a_missing_name_is_refused_with_the_supported_versions(monkeypatch, name):
    check_patched_names()
    monkeypatch.delattr(name)
    with pytest.raises(SetupError) as refusal, ray_instance(None):
        pass
    assert f"Ray {ray.__version__} has no {name}" in str(refusal.value)
    assert SUPPORTED_RAY in str(refusal.value)


def test_a_missing_module_is_refused_in_the_same_way(monkeypatch):
    monkeypatch.delattr("ray._private.node")
    monkeypatch.setitem(sys.modules, "ray._private.node", None)  # importing it now fails
    with pytest.raises(SetupError, match=r"has no ray\._private\.node"), ray_instance(None):
        pass


def test_the_package_requires_the_versions_that_the_message_names():
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert SUPPORTED_RAY in pyproject["project"]["dependencies"]
