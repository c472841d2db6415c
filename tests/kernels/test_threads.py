"""No result depends on which threads take part, and a forked child gets threads of its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from eagle3_gguf.llama.model import LlamaModel
from tests.support.architectures import make_target
from tests.support.deepseek_targets import DEEPSEEKS, make_deepseek_target
from tests.support.packed_models import logits_of
from tests.support.paths import ROOT
from tests.support.systems import needs_kernels

pytestmark = needs_kernels

LONG = np.random.default_rng(0).integers(3, 259, 512).tolist()  # So many tokens are cut into slices.


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3", "gpt-oss"])
def test_a_long_prefill_is_the_same_on_far_more_threads_than_cores(tiny, tmp_path, architecture):
    with LlamaModel(make_target(architecture, tiny, tmp_path)) as model:
        alone = logits_of(model, LONG)
        for threads in (2, 7, 40):
            assert np.array_equal(logits_of(model, LONG, threads), alone)


@pytest.mark.parametrize("architecture", DEEPSEEKS)
def test_latent_attention_is_the_same_in_slices(tiny, tmp_path, architecture):
    with LlamaModel(make_deepseek_target(architecture, tiny, tmp_path)) as model:
        assert np.array_equal(logits_of(model, LONG, 3), logits_of(model, LONG))


def test_models_that_run_at_once_do_not_disturb_each_other(tiny):
    with LlamaModel(tiny.target) as model, ThreadPoolExecutor(4) as pool:
        alone = logits_of(model, LONG[:200])
        assert all(pool.map(lambda _: np.array_equal(logits_of(model, LONG[:200], 3), alone), range(12)))


FORKING = """
import os, sys
from pathlib import Path
from eagle3_gguf.llama.model import LlamaModel
from tests.support.packed_models import logits_of
model = LlamaModel(Path(sys.argv[1]))
before = logits_of(model, threads=3)
if os.fork() == 0:
    print((logits_of(model, threads=3) == before).all(), len(os.listdir("/proc/self/task")), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="counts threads as Linux lists them")
def test_a_forked_child_starts_its_own_helpers(tiny):
    command = [sys.executable, "-c", FORKING, tiny.target]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).split() == ["True", "3"]
