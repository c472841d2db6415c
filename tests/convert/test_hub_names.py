"""Each way of writing a model on Hugging Face comes to one short form."""

from pathlib import Path

import pytest

from eagle3_convert.readers.hub_names import parse_hub_name

SITE = "https://huggingface.co"


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("org/name/", "org/name"),
        ("org/name/sub/folder:f16", "org/name/sub/folder:F16"),
        ("hf.co/org/name", "org/name"),
        ("hf.co/org/name:latest", "org/name"),
        ("HF.co/org/name:q4_k_m", "org/name:Q4_K_M"),
        ("hf.co/org/name:m-Q8_0.gguf", "org/name/m-Q8_0.gguf"),
        ("www.huggingface.co/org/name:Q8_0", "org/name:Q8_0"),
        (f"{SITE}/org/name?library=llama-cpp#usage", "org/name"),
        (f"{SITE}/org/name?show_file_info=m.gguf", "org/name/m.gguf"),
        (f"{SITE}/org/name/tree/main", "org/name"),
        (f"{SITE}/org/name/tree/v2/Q4_K_M", "org/name/Q4_K_M@v2"),
        (f"{SITE}/org/name/commit/0123abc", "org/name@0123abc"),
        (f"{SITE}/org/name/blob/main/sub/config.json", "org/name/sub"),
        (f"{SITE}/org/name/resolve/main/a%2Bb%20c.gguf?download=true", "org/name/a+b c.gguf"),
        (f"{SITE}/org/name/blob/refs%2Fpr%2F3/m.gguf", "org/name/m.gguf@refs/pr/3"),
        (str(Path(f"{SITE}/org/name").as_posix()), "org/name"),
        ("hf://org/name@v2/sub", "org/name/sub@v2"),
        ("org/name/dir/m.gguf", "org/name/dir/m.gguf"),
        ("org/name/tree/main", "org/name/tree/main"),
        ("org/name@main", "org/name"),
        ("org/name@v1.0:Q8_0", "org/name@v1.0:Q8_0"),
        ("org/name:Q8_0@v1.0", "org/name@v1.0:Q8_0"),
        ("org/name@feature/x", "org/name@feature/x"),
        ("org/name@v1/m.gguf", "org/name/m.gguf@v1"),
        ("https://mirror.example/hub/org/name/tree/v2", "org/name@v2"),
    ],
)
def test_the_short_form(text, short, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://mirror.example/hub/")
    assert str(name := parse_hub_name(text)) == short
    assert parse_hub_name(short) == name


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "name",
            "name:8b",
            "hf.co/org",
            "models/absent.gguf",
            "/models/org/m.gguf",
            "./org/name",
            "a--b/c",
        ),
        *("org/name@", "org/name@../x", "org/name/../m.gguf", "org/name/m.gguf:Q8_0", "org/name/a\0.gguf"),
        *(
            f"{SITE}/datasets/org/name",
            f"{SITE}/org/name/blob/main/%2E%2E/m.gguf",
            f"{SITE}.example/org/name",
        ),
    ],
)
def test_what_is_not_a_model_on_the_hub(text):
    assert parse_hub_name(text) is None
