"""The extension as a whole: its threads, its absence, and levels that this processor lacks."""

import shutil
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from splitflash.kernels import cpu as package
from splitflash.kernels.cpu import CpuKernels, levels
from tests.kernels.cases import assert_same_bits

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def test_the_extension_is_built_wherever_there_is_a_compiler():
    assert levels()[-1:] == ["plain"] or not shutil.which("c++")


def test_without_the_extension_there_are_no_levels(monkeypatch):
    monkeypatch.setattr(package, "native", None)
    assert levels() == []
    with pytest.raises(RuntimeError, match="compiler"):
        CpuKernels(1)


def test_python_threads_may_share_kernels_or_have_their_own(cpu):
    matrix, x = cpu.pack(torch.randn(300, 200)), torch.randn(40, 200)
    expected = cpu.linear(x, matrix)

    def work(kernels):
        for step in range(150):
            rows = step % 40 + 1
            assert_same_bits(kernels.linear(x[:rows], matrix), expected[:rows])
            if step % 50 == 0:
                time.sleep(0.005)  # so that the helpers fall asleep

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [cpu, cpu, CpuKernels(4, cpu.level), CpuKernels(1, cpu.level)]))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the state of threads")
def test_helpers_sleep_when_idle_and_end_with_their_kernels(cpu):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    matrix, x = cpu.pack(torch.ones(500, 200)), torch.ones(4, 200)
    others = threads()
    kernels = CpuKernels(3, cpu.level)
    helpers = threads() - others
    assert len(helpers) == 2
    kernels.linear(x, matrix)
    eventually(lambda: all(psutil.Process(id_).status() == "sleeping" for id_ in helpers))
    del kernels
    eventually(lambda: not helpers & threads())


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in levels(), reason="the emulation runs on AVX2")
def test_the_avx512_levels_with_their_instructions_emulated(tmp_path):
    native = ROOT / "splitflash/kernels/cpu/native"
    compiler = ["c++", "-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    emulated = ["-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-include", HERE / "emulated_avx512.h"]
    flags = {
        "avx512_bf16": [*emulated, "-D__AVX512BF16__"],
        "avx512": emulated,
        "avx2": emulated[:3],
        "plain": [],
    }
    for level, extra in flags.items():
        source = [f"-DLEVEL={level}", "-c", native / "level.cpp"]
        subprocess.run([*compiler, *extra, *source, "-o", tmp_path / f"{level}.o"], check=True)

    copy = shutil.copytree(
        ROOT / "splitflash", tmp_path / "splitflash", ignore=shutil.ignore_patterns("*.so")
    )
    module = [native / "module.cpp", native / "pool.cpp", *tmp_path.glob("*.o")]
    module += ["-I", sysconfig.get_path("include"), "-D__builtin_cpu_supports(feature)=true"]
    library = copy / "kernels/cpu/_native.abi3.so"
    subprocess.run([*compiler, *module, "-shared", "-pthread", "-o", library], check=True)
    shutil.copytree(HERE, tmp_path / "tests/kernels")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    # pytest fails if it selects no test, as it would with the real extension on AVX2.
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "avx512"], cwd=tmp_path, check=True)
