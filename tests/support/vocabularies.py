"""Writes tiny models that have published models' tokenizers, or a changed copy of the tiny one."""

import numpy as np
from gguf import GGMLQuantizationType as TensorType

from eagle3_convert import convert_target
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.writers.copying import EncodedTensor, write_encoded
from tests.support import tiny_models
from tests.support.gguf_files import edit_gguf, read_gguf


def with_tokenizer(vocabulary_file, path, fields):
    """Writes a one-layer model with the tokenizer of one of llama.cpp's test files, and more metadata."""
    tokenizer = {
        key: entry for key, entry in read_header(vocabulary_file).metadata.items() if "tokenizer." in key
    }
    checkpoint = tiny_models.target(num_hidden_layers=1, hidden_size=32, tie_word_embeddings=True)
    convert_target(checkpoint.save(path.with_suffix("")), small := path.with_suffix(".small"), "f32")
    tensors = {name: np.array(tensor.data) for name, tensor in read_gguf(small)[1].items()}
    size = len(tokenizer["tokenizer.ggml.tokens"].value)
    tensors["token_embd.weight"] = np.resize(tensors["token_embd.weight"], (size, 32))
    sizes = {
        key: entry
        for key, entry in read_header(small).metadata.items()
        if "tokenizer." not in key and "vocab_size" not in key
    }
    encoded = {name: EncodedTensor(each.shape, TensorType.F32, [each]) for name, each in tensors.items()}
    write_encoded(path, "llama", sizes | tokenizer | fields, encoded)
    return path


def with_other_vocabulary(model_file, path):
    """Writes a copy of a tiny model with other ids for its ordinary tokens, and two merges fewer."""
    fields, tensors = read_gguf(model_file)
    tokens, special = fields["tokenizer.ggml.tokens"], len(tiny_models.SPECIAL_TOKENS)
    order = np.array([*range(special), *np.random.default_rng(0).permutation(range(special, len(tokens)))])
    changed = {
        key: [fields[key][id] for id in order]
        for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
    }
    changed["tokenizer.ggml.merges"] = [
        each for each in fields["tokenizer.ggml.merges"] if each not in ("a n", "e r")
    ]
    rows = {name: tensors[name].data[order] for name in ("token_embd.weight", "output.weight")}
    return edit_gguf(model_file, path, changed, rows)
