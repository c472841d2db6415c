"""Downloads published models, and converts them with llama.cpp's script."""

import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support.llama_source import HOME, fetch_sources


def converted_by_llama_cpp(repository):
    """Returns the model's Q8_0 GGUF, which is kept between runs beside llama.cpp's sources."""
    path = HOME / "models" / f"{repository.partition('/')[2]}-Q8_0.gguf"
    if not path.exists():
        checkpoint = snapshot_download(
            repository, allow_patterns=["*.json", "*.jinja", "merges.txt", "*.safetensors"]
        )
        converter = fetch_sources() / "convert_hf_to_gguf.py"
        path.parent.mkdir(exist_ok=True)
        # An interrupted conversion must not leave a file that the next run would trust.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder, path.name)
            command = [sys.executable, converter, checkpoint, "--outtype", "q8_0", "--outfile", partial]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-3000:]
            partial.replace(path)
    return path
