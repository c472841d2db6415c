"""What several test files need."""

import os
import subprocess
import sys

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from eagle3_gguf.llama.batch import Batch

COMMAND = [sys.executable, "-m", "eagle3_gguf"]
PROMPT = [40, 77, 130, 9, 201, 55, 18, 99, 250, 64, 33, 120]


def run_cli(*arguments, stdin=b"", env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        timeout=300,
        **options,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def assert_refused(done, *phrases):
    """One message with the given phrases, and neither a traceback nor an abort."""
    assert done.returncode in (1, 2), done.stderr
    assert "Traceback" not in done.stderr
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("Error: ")]
    for phrase in phrases:
        assert phrase in message


def read_gguf(path):
    """Metadata and tensors, by way of the gguf package rather than our own reader."""
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


def write_gguf(path, fields, tensors, **options):
    writer = gguf.GGUFWriter(path, fields["general.architecture"], **options)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    for key, value in fields.items():
        if value is not None and key != "general.architecture":
            adders.get(type(value), writer.add_array)(key, value)
    for name, array in tensors.items():
        if array is not None:
            quantised = gguf.GGMLQuantizationType.Q8_0 if array.dtype == np.uint8 else None
            writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=quantised)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edit_gguf(source, path, fields=None, tensors=None, architecture=None, **options):
    """A changed copy of an F32 or Q8_0 GGUF. None removes an entry."""
    old_fields, old_tensors = read_gguf(source)
    if architecture:
        prefix = old_fields["general.architecture"] + "."
        old_fields = {key.replace(prefix, f"{architecture}."): value for key, value in old_fields.items()}
        old_fields["general.architecture"] = architecture
    arrays = {name: tensor.data for name, tensor in old_tensors.items()}
    return write_gguf(path, old_fields | (fields or {}), arrays | (tensors or {}), **options)


def transformers_pass(folder, tokens):
    """Logits, and the input of each layer."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        output = model(torch.tensor([tokens]), output_hidden_states=True)
    return output.logits[0].numpy(), [state[0].numpy() for state in output.hidden_states]


def decode_all(context, tokens, start=0, lane=0):
    """Logits for every token, from one pass."""
    batch = Batch()
    batch.extend(tokens, start, [lane], output=True)
    context.decode(batch)
    return np.array([context.logits(row) for row in range(len(tokens))])
