"""Each command imports only the heavy packages that it needs."""

import subprocess
import sys

import torch

from tests.support import tiny_models
from tests.support.commands import run_without
from tests.support.torch_files import saved


def test_each_command_needs_only_what_it_uses(tiny, tmp_path):
    heavy = ["torch", "transformers", "tokenizers"]
    arguments = ["--target", tiny.folder, "-o", tmp_path / "out.gguf"]
    assert run_without([*heavy, "llama_cpp"], "convert", tiny.random_folder, *arguments).returncode == 0
    generate = ["generate", "Hi", "-m", tiny.folder, "-md", tmp_path / "out.gguf", "-n", 5]
    assert run_without(heavy, *generate).returncode == 0
    assert "pip install --force-reinstall" in run_without(["llama_cpp"], *generate).stderr


def test_a_pytorch_file_converts_without_importing_torch(tiny, tmp_path):
    checkpoint, folders = (
        tiny_models.drafter(tiny.model),
        [tmp_path / kind / "random" for kind in ("zip", "old")],
    )
    state = {name: torch.from_numpy(each) for name, each in checkpoint.tensors.items()}
    for folder, legacy in zip(folders, (False, True), strict=True):
        (checkpoint.save(folder) / "model.safetensors").unlink()
        (folder / "pytorch_model.bin").write_bytes(saved(state, legacy=legacy))
    script = """if True:
        import sys
        from eagle3_convert import convert_drafter
        for folder in sys.argv[2:]:
            convert_drafter(folder, sys.argv[1], folder + ".gguf", "f32")
        print("torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script, tiny.target, *folders]).strip() == b"False"
    assert {folder.with_suffix(".gguf").read_bytes() for folder in folders} == {tiny.random.read_bytes()}


def test_the_converter_stands_apart_from_the_runtime():
    script = "import eagle3_convert.readers.hub, sys"
    script += "; print({'eagle3_gguf', 'llama_cpp', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
