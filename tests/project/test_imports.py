"""Each command imports only the heavy packages that it needs."""

import subprocess
import sys

from tests.support import tiny_models
from tests.support.commands import run_without


def test_each_command_needs_only_what_it_uses(tiny, tmp_path):
    heavy = ["torch", "transformers", "tokenizers"]
    arguments = ["--target", tiny.folder, "-o", tmp_path / "out.gguf"]
    assert run_without([*heavy, "llama_cpp"], "convert", tiny.random_folder, *arguments).returncode == 0
    generate = ["generate", "Hi", "-m", tiny.folder, "-md", tmp_path / "out.gguf", "-n", 5]
    assert run_without(heavy, *generate).returncode == 0
    assert "pip install --force-reinstall" in run_without(["llama_cpp"], *generate).stderr

    folder = tiny_models.drafter(tiny.model).save(tmp_path / "drafter")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pip install torch" in run_without(heavy, "convert", folder, *arguments).stderr


def test_the_converter_stands_apart_from_the_runtime():
    script = "import eagle3_convert.readers.hub, sys"
    script += "; print({'eagle3_gguf', 'llama_cpp', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
