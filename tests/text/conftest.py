import pytest

from eagle3_gguf.llama.chat_template import CHATML


@pytest.fixture(scope="session")
def source(llama_sources):
    """Gives a function that reads one of llama.cpp's templates by name. For None it returns ChatML."""

    def read(name):
        path = llama_sources / f"models/templates/{name}.jinja"
        return path.read_text(encoding="utf-8") if name else CHATML

    return read
