"""A short run of scripts/soak.py gets right answers, and would notice wrong ones."""

import pytest

from scripts import soak


@pytest.mark.slow
def test_a_short_soak(server, plain, drafting, monkeypatch):
    cases = soak.make_cases(plain)
    outcomes = soak.send_all(server, cases, range(150))
    assert outcomes.keys() == set(soak.KINDS)
    server.wait_for(processing=0)
    wrong = [case._replace(text=case.text + "x") for case in cases]
    assert "wrong" in soak.send_all(server, wrong, range(20))
