"""Tells the user how to convert a target that we cannot, with llama.cpp's own converter."""

import shlex
from pathlib import Path

from eagle3_convert.readers.sources import Checkpoint

PASS_A_GGUF = "Pass a GGUF of this model instead; llama.cpp's convert_hf_to_gguf.py makes one."


def pass_a_gguf(checkpoint: Checkpoint) -> str:
    """Returns the end of an error message, with each command that makes the GGUF on a line of its own."""
    commands = []
    if isinstance(checkpoint.place, Path):
        folder = str(checkpoint.place.resolve())
    else:
        # The script's --remote would need no download, but it leaves out chat_template.jinja.
        only = ["--include", f"{checkpoint.subfolder}*"] if checkpoint.subfolder else []
        only += ["--revision", checkpoint.place.revision] if checkpoint.place.revision else []
        commands.append(["hf", "download", checkpoint.place.id, *only, "--local-dir", checkpoint.name])
        folder = f"{checkpoint.name}/{checkpoint.subfolder}".rstrip("/")
    output = ["--outtype", "q8_0", "--outfile", f"./{checkpoint.name}-Q8_0.gguf"]
    commands.append(["python", "convert_hf_to_gguf.py", folder, *output])
    return f"{PASS_A_GGUF} In llama.cpp's folder, run:" + "".join(f"\n  {shlex.join(c)}" for c in commands)
