"""A driver that is older than torch's CUDA is named, by `doctor` and by every refusal."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from splitflash.bench import checkup
from splitflash.cluster import serve
from splitflash.config.load import override
from splitflash.config.schema import Config
from splitflash.errors import SetupError
from splitflash.kernels import driver
from splitflash.kernels.select import select_kernels

TOO_OLD = r"driver 570\.86\.15 is too old: it runs CUDA 12\.8.* 580 or later.*--device cpu"


@pytest.fixture
def install_driver(monkeypatch, tmp_path):
    """Stand in for a host with one card, on which torch for CUDA 13.0 cannot start."""
    version_file = tmp_path / "version"
    version_file.write_text(
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23 23:23:10 UTC 2025\n"
        "GCC version:  gcc version 12.3.0\n"
    )
    monkeypatch.setattr(driver, "_DRIVER_VERSION_FILE", version_file)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    def install(cuda_version):
        def get_version(pointer):
            pointer.contents.value = cuda_version
            return 0

        def load(name):
            if cuda_version is None:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=get_version)

        monkeypatch.setattr(ctypes, "CDLL", load)

    return install


def test_a_worker_names_an_old_driver(install_driver):
    install_driver(12080)
    with pytest.raises(SetupError, match=TOO_OLD):
        select_kernels("auto", "cuda", torch.bfloat16, torch.get_num_threads())


@pytest.mark.parametrize(
    ("settings", "is_refused"),
    [({}, True), ({"device": "cpu"}, False), ({"cluster.ray_address": "auto"}, False)],
)
def test_serve_refuses_an_old_driver_before_it_looks_for_the_model(
    install_driver, monkeypatch, settings, is_refused
):
    def find_models(_):
        raise SetupError("it went on")

    install_driver(12080)
    monkeypatch.setattr(serve, "find_models", find_models)
    with pytest.raises(SetupError, match=TOO_OLD if is_refused else "it went on"):
        serve._check_and_download_models(override(Config(), settings))


@pytest.mark.parametrize(("device", "grade"), [("auto", "fail"), ("cuda", "fail"), ("cpu", "warn")])
def test_doctor_names_an_old_driver(install_driver, device, grade):
    install_driver(12080)
    finding = checkup._check_gpu(override(Config(), {"device": device}))
    assert finding.grade == grade
    assert "driver 570.86.15 is too old" in finding.detail


def test_an_older_minor_version_or_no_driver_is_not_called_too_old(install_driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    install_driver(12020)
    assert "CUDA_VISIBLE_DEVICES" in driver.explain_missing_gpu()
    install_driver(None)
    assert "--gpus all" in driver.explain_missing_gpu()
