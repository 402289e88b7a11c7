"""The dot instructions of processors other than this one, by way of dot_instruction.cpp."""

import shutil
import subprocess
from pathlib import Path

import pytest

from splitflash.kernels.cpu.fields import native

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "splitflash/kernels/cpu/native"
PROGRAM = HERE / "dot_instruction.cpp"
FLAGS = [
    "-std=c++17",
    "-O2",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-pthread",
    f"-I{NATIVE}",
]
ARM_COMPILER = "aarch64-linux-gnu-g++"
_, HAS_AVX512_VNNI = native.levels().get("avx512", (0, False))

pytestmark = pytest.mark.slow


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64")),
    reason="it needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_arms_dot_product_under_qemu(tmp_path):
    program = tmp_path / "program"
    run(ARM_COMPILER, *FLAGS, "-static", PROGRAM, NATIVE / "pool.cpp", "-o", program)
    assert int(run("qemu-aarch64", "-cpu", "neoverse-n1", program)) > 1000
    with pytest.raises(subprocess.CalledProcessError, match="SIGILL"):  # so SDOT was really used
        run("qemu-aarch64", "-cpu", "cortex-a53", program)


@pytest.mark.skipif(not HAS_AVX512_VNNI, reason="it runs on AVX-512 VNNI")
def test_avx_vnni_in_the_encoding_of_avx512(tmp_path):
    """Both have the same 256-bit instruction, and few processors have both encodings."""
    assembly = run("c++", *FLAGS, "-mavx2", "-mfma", "-mf16c", "-S", PROGRAM, "-o", "-")
    assert "{vex} vpdpbusd" in assembly
    source = tmp_path / "program.s"
    source.write_text(assembly.replace("{vex} vpdpbusd", "{evex} vpdpbusd"))
    run("c++", *FLAGS, source, NATIVE / "pool.cpp", "-o", tmp_path / "program")
    assert int(run(tmp_path / "program")) > 1000
