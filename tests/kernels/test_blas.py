"""A build of llama.cpp with BLAS, which is the default on macOS, gives the same bits as one without."""

import ctypes.util
import subprocess
import sys

import pytest

from tests.support.llama_source import fetch_sources
from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or not ctypes.util.find_library("blas"), reason="needs Debian's libblas-dev"
    ),
]

COMPARISON = """
import ctypes, sys
from pathlib import Path
from eagle3_gguf.llama.devices import Placement
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.process.ggml_hooks import register_backend
from eagle3_gguf.process.library import lib
from tests.support.packed_models import logits_of
def logits(**options):
    return logits_of(LlamaModel(Path(sys.argv[1]), 0, **options))
without_blas = logits(stock_kernels=True)
ctypes.CDLL(lib.llama_cpp._lib._name, ctypes.RTLD_GLOBAL)
register_backend(ctypes.CFUNCTYPE(ctypes.c_void_p)(("ggml_backend_blas_reg", ctypes.CDLL(sys.argv[2])))())
ours_agree = (logits(placement=Placement(stays_mapped=True)) == logits()).all()
print(ours_agree, (logits(stock_kernels=True) == without_blas).all())
"""


def test_blas_serves_stock_kernels_and_leaves_our_unpacked_weights_alone(tiny, tmp_path):
    ggml, library = fetch_sources() / "ggml", tmp_path / "blas.so"
    includes = [f"-I{ggml / folder}" for folder in ("include", "src")]
    source = ggml / "src/ggml-blas/ggml-blas.cpp"
    subprocess.run(["c++", "-shared", "-fPIC", *includes, source, "-lblas", "-o", library], check=True)
    command = [sys.executable, "-c", COMPARISON, tiny.target, library]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).split() == ["True", "False"]
