"""Reads, writes and edits GGUF files with the gguf package."""

import gguf
import numpy as np


def read_gguf(path):
    """Returns the metadata and the tensors, as the gguf package reads them rather than our own reader."""
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


def write_gguf(path, fields, tensors, quantised_as=gguf.GGMLQuantizationType.Q8_0, **options):
    """Writes a GGUF, and returns its path. An array of bytes holds blocks of the type `quantised_as`."""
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
            quantised = quantised_as if array.dtype == np.uint8 else None
            writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=quantised)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edit_gguf(source, path, fields=None, tensors=None, architecture=None, **options):
    """Writes a changed copy of an F32 or Q8_0 GGUF, and returns its path. None removes an entry."""
    old_fields, old_tensors = read_gguf(source)
    if architecture:
        prefix = old_fields["general.architecture"] + "."
        old_fields = {key.replace(prefix, f"{architecture}."): value for key, value in old_fields.items()}
        old_fields["general.architecture"] = architecture
    arrays = {name: tensor.data for name, tensor in old_tensors.items()}
    return write_gguf(path, old_fields | (fields or {}), arrays | (tensors or {}), **options)


def arithmetic_of(path):
    """Returns all of a GGUF but its notes on where it came from."""
    fields, tensors = read_gguf(path)
    kept = {
        key: each
        for key, each in fields.items()
        if key not in ("general.name", "eagle3.dialect", "eagle3.tap_rule")
    }
    return kept, {
        name: (each.tensor_type, each.data.shape, each.data.tobytes()) for name, each in tensors.items()
    }
