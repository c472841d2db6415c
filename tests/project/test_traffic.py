"""scripts/traffic.py counts few bytes crossing to a device in a round."""

import pytest

from scripts import traffic
from tests.support.systems import needs_kernels


@needs_kernels
@pytest.mark.slow
def test_a_greedy_round_moves_under_2_mb_with_a_large_vocabulary(start_worker, tmp_path, monkeypatch):
    files = traffic.make_files(tmp_path)
    with traffic.behind_a_relay(files) as running:
        counts = traffic.count(*running, rounds=16)
    assert counts["drafts"] > 4
    assert counts["most bytes"] < 2e6
    assert counts["target's reuse"] > 0.7
    monkeypatch.setenv("EAGLE3_GGUF_HOST_LOGITS", "1")
    with traffic.behind_a_relay(files) as running:
        assert traffic.count(*running, rounds=2)["most bytes"] > 2e6
