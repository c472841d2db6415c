"""This fixture runs `generate` on the tiny models."""

import pytest

from tests.support.commands import run_cli


@pytest.fixture
def generate(tiny):
    def run(*arguments, model=tiny.target, draft=tiny.good, **options):
        return run_cli("generate", "-m", model, "-md", draft, "-t", 1, "-n", 30, *arguments, **options)

    return run
