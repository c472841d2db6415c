"""`train` fits -ngl to a device's memory. An RPC worker stands in for the GPU."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.llama.rpc_workers import connect
from eagle3_gguf.training.collect import collect
from eagle3_gguf.training.offload import load_target
from eagle3_gguf.training.recipe import Recipe
from eagle3_gguf.training.shards import Origin, ShardFolder
from tests.support.prompts import random_cases


@pytest.fixture
def load(tiny, workers, monkeypatch):
    """Gives a function that loads the target on a machine whose one GPU has `free` bytes."""
    with ExitStack() as stack:
        (device,) = connect(DeviceFlags.parse(rpc=workers[0]).workers, stack)

        def load(free, gpu_layers=None):
            monkeypatch.setattr(
                "eagle3_gguf.loading.layout.default_gpus", lambda: [replace(device, free=free)]
            )
            model = load_target(tiny.target, gpu_layers, 256, 1, stack)
            return model, model.layer_devices.count(device.name)

        yield load


def test_the_layers_that_fit_are_offloaded_unless_ngl_is_given(load, tmp_path):
    (_, every), (model, some), (_, given) = load(1e9), load(8e6), load(8e6, gpu_layers=-1)
    assert 0 < some < every == given == 9
    data = ShardFolder(tmp_path, Origin("", "", [2, 6, 7]))
    collect(model, random_cases(4), data, Recipe(max_tokens=8, ctx_size=256), threads=1)
    assert data.answers == 4


def test_a_refusal_names_a_flag_that_train_has(load, monkeypatch):
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit.available_memory", lambda: 1e3)
    with pytest.raises(Eagle3Error, match="Giving -ngl tries anyway"):
        load(1e3)
