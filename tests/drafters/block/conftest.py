"""Converts the other block drafters that llama.cpp runs, once for all of these tests."""

import pytest

from tests.support.block_drafters import converted
from tests.support.block_variants import VARIANTS, as_mistral_large4


@pytest.fixture(scope="session")
def variant_files(tiny, tmp_path_factory):
    """Gives the checkpoint folder and the GGUF of each. Tests must not change them."""
    files = {
        kind: converted(build(tiny.model), tiny.target, tmp_path_factory.mktemp(kind))
        for kind, build in VARIANTS.items()
    }
    mistral = as_mistral_large4(files["lfm2"][1], tmp_path_factory.mktemp("mistral") / "drafter.gguf")
    return files | {"mistral": (None, mistral)}
