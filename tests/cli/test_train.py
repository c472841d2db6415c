"""`train` refuses bad flags by name."""

import pytest

from tests.support.commands import assert_refused, run_cli


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--fit-minutes", "nan"], "--fit-minutes"),
        (["--measure-minutes", -1], "--measure-minutes"),
        (["--width", 100], "multiple of 64"),
        (["--prompts", "absent"], "absent"),
    ],
)
def test_bad_flags(tiny, flags, phrase):
    assert_refused(run_cli("train", "-m", tiny.target, *flags), phrase)
