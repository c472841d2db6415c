"""This fixture gives a test a drafter's checkpoint that it may change."""

import pytest

from tests.support import tiny_models


@pytest.fixture
def checkpoint(tiny):
    return tiny_models.drafter(tiny.model)
