"""scripts/device_check.py passes on the CPU and on RPC workers, and it can fail."""

import pytest

from eagle3_convert.writers import writer
from scripts import device_check
from tests.support.systems import LACKS_KERNELS


@pytest.mark.slow
def test_the_device_check_passes_on_workers(workers, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["device_check.py", "--rpc", ",".join(workers)])
    assert device_check.main() == 0
    printed = capsys.readouterr().out
    assert "two GPUs" in printed
    assert LACKS_KERNELS or "nothing is ranked there" not in printed


def test_the_device_check_passes_and_can_fail(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["device_check.py"])
    assert device_check.main() == 0
    assert "FAIL" not in capsys.readouterr().out
    monkeypatch.setattr(writer, "interleave_rotary_rows", lambda rows, _: rows)
    assert device_check.main() == 1
    assert "FAIL" in capsys.readouterr().out
