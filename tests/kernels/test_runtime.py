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

from splitflash.kernels.cpu import CpuKernels, levels, runtime
from tests.kernels.cases import assert_same_bits

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NATIVE = ROOT / "splitflash/kernels/cpu/native"


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no compiler")
def test_the_extension_is_built_wherever_there_is_a_compiler():
    assert levels()[-1:] == ["plain"]


def test_without_the_extension_there_are_no_levels(monkeypatch):
    monkeypatch.setattr(runtime, "native", None)
    assert levels() == []
    with pytest.raises(RuntimeError, match="compiler"):
        CpuKernels(threads=1)


def test_python_threads_may_share_a_back_end_or_have_their_own(cpu):
    matrix = cpu.pack(torch.randn(300, 200))
    x = torch.randn(40, 200)
    expected = cpu.linear(x, matrix)

    def multiply_many_times(kernels):
        for step in range(150):
            num_tokens = step % 40 + 1
            assert_same_bits(kernels.linear(x[:num_tokens], matrix), expected[:num_tokens])
            if step % 50 == 0:
                time.sleep(0.005)  # so that the native threads fall asleep

    back_ends = [cpu, cpu, CpuKernels(4, cpu.level), CpuKernels(1, cpu.level)]
    with ThreadPoolExecutor(len(back_ends)) as pool:
        list(pool.map(multiply_many_times, back_ends))


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the state of threads")
def test_native_threads_sleep_when_idle_and_end_with_their_back_end(cpu):
    matrix = cpu.pack(torch.ones(500, 200))
    x = torch.ones(4, 200)
    earlier_threads = thread_ids()
    kernels = CpuKernels(threads=3, level=cpu.level)
    new_threads = thread_ids() - earlier_threads
    assert len(new_threads) == 2  # the caller is the third

    kernels.linear(x, matrix)
    wait_until(lambda: all(psutil.Process(id_).status() == "sleeping" for id_ in new_threads))

    del kernels
    wait_until(lambda: not new_threads & thread_ids())


def build_with_emulated_avx512(build_dir, library):
    """Build the extension so that it offers every level, and runs them all on AVX2."""
    compiler = ["c++", "-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
    avx2 = ["-mavx2", "-mfma", "-mf16c"]
    emulated = [*avx2, "-Wno-psabi", "-include", HERE / "emulated_avx512.h"]
    flags_by_level = {
        "avx512_bf16": [*emulated, "-D__AVX512BF16__"],
        "avx512": emulated,
        "avx2": avx2,
        "plain": [],
    }
    inputs = [NATIVE / "module.cpp", NATIVE / "pool.cpp"]
    for level, flags in flags_by_level.items():
        object_file = build_dir / f"{level}.o"
        source = [f"-DLEVEL={level}", "-c", NATIVE / "level.cpp"]
        subprocess.run([*compiler, *flags, *source, "-o", object_file], check=True)
        inputs.append(object_file)
    flags = ["-I", sysconfig.get_path("include"), "-D__builtin_cpu_supports(feature)=true"]
    subprocess.run([*compiler, *inputs, *flags, "-shared", "-pthread", "-o", library], check=True)


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in levels(), reason="the emulation runs on AVX2")
def test_the_avx512_levels_pass_with_their_instructions_emulated(tmp_path):
    package = tmp_path / "splitflash"
    shutil.copytree(ROOT / "splitflash", package, ignore=shutil.ignore_patterns("*.so"))
    shutil.copytree(HERE, tmp_path / "tests/kernels")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    build_with_emulated_avx512(tmp_path, package / "kernels/cpu/_native.abi3.so")
    # pytest fails if it selects no test, as it would with the real extension on AVX2.
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "avx512"], cwd=tmp_path, check=True)
