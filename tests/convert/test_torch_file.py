"""What `torch.save` writes is read without torch, as torch reads it, and nothing else is."""

import io
import pickle
import random
import tracemalloc
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from eagle3_convert import Eagle3Error
from eagle3_convert.readers import pickles, torch_file
from eagle3_convert.readers.sources import locate
from eagle3_convert.readers.weights import open_weights
from tests.support.torch_files import damaged, saved, with_members

formats = pytest.mark.parametrize("legacy", [False, True])


@pytest.fixture
def opened(tmp_path):
    (tmp_path / "config.json").write_text("{}")

    def open_bytes(data):
        (tmp_path / "pytorch_model.bin").write_bytes(data)
        return open_weights(locate(tmp_path))

    return open_bytes


def assert_same(weights, state):
    assert list(weights) == list(state)
    for name, tensor in state.items():
        expected = torch.atleast_1d(tensor.detach())
        expected = expected.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else expected
        assert weights[name].shape == tensor.shape
        for start, stop in ((0, len(expected)), (len(expected) // 3, len(expected) // 2 + 1)):
            rows = weights[name].read_rows(start, stop)
            assert rows.flags.c_contiguous
            np.testing.assert_array_equal(rows, expected[start:stop].double(), err_msg=name)


@formats
def test_every_type(opened, legacy):
    types = {
        "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
        "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
        "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8,
        "BOOL": torch.bool,
    }  # fmt: skip
    state = {name: torch.linspace(-9, 100, 35).reshape(7, 5).to(dtype) for name, dtype in types.items()}
    weights = opened(saved(state, legacy=legacy))
    assert_same(weights, state)
    assert [(each.type, each.bytes) for each in weights.values()] == [(k, v.nbytes) for k, v in state.items()]


@formats
def test_views_of_one_storage(opened, legacy):
    base, chance = torch.arange(6000.0).bfloat16().reshape(10, 20, 30), random.Random(0)
    state = {
        "whole": base,
        "tied": base,
        "scalar": base[3, 4, 5],
        "empty": base[:0],
        "diagonal": base.diagonal(),
    }
    state |= {"repeated": base[2, :, 7:8].expand(3, 20, 9), "overlapping": base[1, 1].unfold(0, 6, 2)}
    for number in range(200):
        cuts = [slice(chance.randrange(n), None, chance.choice([1, 1, 2, 7])) for n in base.shape]
        state[f"view {number}"] = base[tuple(cuts)].permute(chance.sample(range(3), 3))
    assert_same(opened(saved(state, legacy=legacy)), state)


@formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_the_state_of_nested_modules(opened, legacy, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Sequential(torch.nn.BatchNorm1d(4)))
    model[0].bias.note = model[1][0].running_mean.note = {"attributes": ["are dropped"]}
    for state in (model.state_dict(), model.state_dict(keep_vars=True), OrderedDict()):
        assert_same(opened(saved(state, legacy=legacy, pickle_protocol=protocol)), state)


def test_files_from_other_machines_and_settings(opened, monkeypatch):
    state = {"weight": torch.linspace(-1, 1, 12).reshape(3, 4), "ids": torch.arange(5)}
    swapped = {f"data/{key}": each.numpy().byteswap().tobytes() for key, each in enumerate(state.values())}
    big_endian = with_members(saved(state), swapped | {"byteorder": b"big"})
    assert_same(opened(big_endian), torch.load(io.BytesIO(big_endian)))
    assert_same(opened(big_endian), state)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)  # as in a file of over 4 GiB
        zip64 = with_members(saved(state), {})
    assert b"PK\x06\x06" in zip64
    assert_same(opened(zip64), state)
    monkeypatch.setattr("torch.serialization.location_tag", lambda _: "cuda:3")
    monkeypatch.setattr("torch.serialization.get_crc32_options", lambda: False)
    assert b"cuda:3" in saved(state)
    assert_same(opened(saved(state)), state)


@formats
@pytest.mark.parametrize("transposed", [False, True])
def test_a_tensor_is_never_held_whole(opened, legacy, transposed):
    tensor = torch.ones(1024, 1024)
    weight = opened(saved({"weight": tensor.T if transposed else tensor}, legacy=legacy))["weight"]
    tracemalloc.start()
    try:
        assert weight.read_rows(500, 516).sum() == 16 * 1024
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < tensor.nbytes / 10


class Calls:
    """Is pickled as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def view(offset, shape, strides):
    storage = torch.ones(6)._typed_storage()
    return {
        "a": Calls(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, OrderedDict())
    }


@formats
@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        ({"model": {"a": torch.ones(2)}}, "not a plain dictionary"),
        ({"a": torch.ones(2), "step": 7}, "not a plain dictionary"),
        ([torch.ones(2)], "not a plain dictionary"),
        (torch.nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        ({"a": torch.ones(2).to_sparse()}, "sparse"),
        ({"a": torch.ones(2, dtype=torch.complex64)}, "ComplexFloatStorage"),
        ({"a": torch.ones(2)._neg_view()}, "negated"),
        (view(1, (2, 3), (3, 1)), "larger than its storage"),
        (view(0, (1 << 20, 1 << 20), (0, 0)), "larger than its storage"),
        (view(5, (2,), (-1,)), "described wrongly"),
        (view(0, (2, 3), (1,)), "described wrongly"),
    ],
)
def test_anything_but_a_state_dict_is_refused(opened, legacy, value, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        opened(saved(value, legacy=legacy))


@formats
def test_a_pickled_call_is_not_made(opened, tmp_path, legacy):
    with pytest.raises(Eagle3Error, match="can run code"):
        opened(saved({"a": Calls(Path.mkdir, tmp_path / "ran")}, legacy=legacy))
    assert not (tmp_path / "ran").exists()


def test_each_kind_of_damage_is_named(opened, tmp_path):
    good, old = saved({"abc": torch.ones(8)}), saved({"abc": torch.ones(8)}, legacy=True)
    nested_key = pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 1000 + pickle.NONE + pickle.SETITEM
    for data, phrase in (
        (b"", "does not begin as a PyTorch file"),
        (b"<html>Not found</html>", "does not begin as a PyTorch file"),
        (good[:-30], "cut short"),
        (old[:-1], "cut short"),
        (good.replace(b"abc", b"abd"), "checksum"),
        (with_members(good, {"data/0": None}), "lacks 'data/0'"),
        (with_members(good, {"data/0": bytes(28)}), "wrong size"),
        (with_members(good, {"data.pkl": nested_key + pickle.STOP}), "neither text nor a number"),
        (with_members(good, {}, zipfile.ZIP_DEFLATED), "compressed"),
    ):
        with pytest.raises(Eagle3Error, match=phrase):
            opened(data)
    weight = opened(old)["abc"]
    (tmp_path / "pytorch_model.bin").write_bytes(old[:-1])
    with pytest.raises(Eagle3Error, match="cut short"):
        weight.read()


@pytest.mark.parametrize(
    ("module", "limit"), [(pickles, "MAX_INSTRUCTIONS"), (torch_file, "MAX_PICKLE_BYTES")]
)
def test_the_list_of_tensors_has_limits(opened, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 20)
    with pytest.raises(Eagle3Error, match="over the limit"):
        opened(saved({"a": torch.ones(2)}))


@formats
@pytest.mark.filterwarnings("ignore:invalid escape sequence")  # pickletools says so of a damaged name
def test_a_file_damaged_at_random_is_read_or_refused(opened, legacy):
    base = torch.arange(24.0).reshape(4, 6)
    state = OrderedDict(a=base, b=torch.nn.Parameter(base.T[1:]), c=base.to(torch.float8_e5m2))
    good, outcomes = saved(state, legacy=legacy), Counter()
    for seed in range(400):
        try:
            for weight in opened(damaged(good, random.Random(seed))).values():
                assert weight.read_rows(0, (*weight.shape, 1)[0]).size == np.prod(weight.shape)
            outcomes["read"] += 1
        except Eagle3Error as error:
            outcomes["unreadable" if "Cannot read" in str(error) else "refused"] += 1
    assert outcomes.keys() == {"read", "refused"}
    assert min(outcomes.values()) > 20
