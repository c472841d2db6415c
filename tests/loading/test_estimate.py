"""The memory estimate is close to what an engine takes."""

import json
import sys

import pytest

from eagle3_gguf.models.defaults import TARGET_OF_LONE_DRAFTER
from scripts import check_estimate
from tests.support.commands import run_cli


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the estimate's constants were measured on Linux")
@pytest.mark.parametrize("arguments", [{"ctx_size": 1024}, {"ctx_size": 512, "parallel": 2}])
def test_the_estimate_is_within_a_tenth_of_the_peak(smollm, arguments):
    arguments = json.dumps(arguments | {"model": TARGET_OF_LONE_DRAFTER, "threads": 1})
    done = run_cli(arguments, command=[sys.executable, check_estimate.__file__])
    assert json.loads(done.stdout)["ratio"] == pytest.approx(1, abs=0.1)
