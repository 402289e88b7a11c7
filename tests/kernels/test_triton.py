"""What can be checked of the Triton kernel without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

SHARED_MEMORY_BYTES = 99 << 10  # the least of any GPU from sm80 on


def test_attention_in_the_interpreter():
    # Triton reads the variable when it is imported, which may have happened in this process.
    tests = Path(__file__).with_name("test_attention.py")
    command = [sys.executable, "-m", "pytest", "-q", tests, "-k", "interpreted"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="the interpreter does not compile")
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "head_dim", "rows", "causal"),
    [("bf16", 128, 512, True), ("fp16", 72, 3, False), ("fp32", 256, 512, True)],
)
def test_attention_compiles(architecture, dtype, head_dim, rows, causal, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from splitflash.kernels.triton.attention import paged_attention, tile_sizes

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"KV_HEADS": 2, "GROUP": 3, "HEAD_DIM": head_dim, "PAGE_SIZE": 48, "CAUSAL": causal}
    constants |= tile_sizes(rows, head_dim, 4 if dtype == "fp32" else 2)
    types = 3 * [f"*{dtype}"] + 5 * ["*i64"] + 4 * ["i32"] + len(constants) * ["constexpr"]
    signature = dict(zip(paged_attention.arg_names, types, strict=True))
    # A launch tells the compiler which pointers and strides are multiples of 16.
    aligned = {(i,): [["tt.divisibility", 16]] for i in (0, 1, 2, 9, 10)}
    source = ASTSource(paged_attention, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= SHARED_MEMORY_BYTES
    assert ("mma" in kernel.asm["ptx"]) == (dtype != "fp32")
