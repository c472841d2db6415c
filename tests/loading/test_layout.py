"""Models are placed on devices as the flags and the free memory say, here on two RPC workers."""

import re
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest

from eagle3_convert import Eagle3Error
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.llama.devices import HOST, Device, gpu_pointers
from eagle3_gguf.llama.footprint import CACHE, DRAFTER, WEIGHTS
from eagle3_gguf.loading.layout import choose_layout
from tests.support.architectures import ARCHITECTURES, EXPERTS, make_target
from tests.support.crowds import text_of
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf
from tests.support.systems import needs_kernels


def needs(engine, name):
    return sum(size for (device, _), size in engine.fit.footprint.items() if device == name)


def layers_of(engine):
    return engine.prompter.model.layer_devices


def test_layers_go_where_the_flags_say(on_workers, worker_names, plain):
    first, second = worker_names
    for flags, expected in (
        ({}, [first] * 9),
        ({"n_gpu_layers": 3}, [HOST] * 6 + [first] * 3),
        ({"device": worker_names, "tensor_split": "2,1"}, [first] * 6 + [second] * 3),
        ({"device": worker_names[::-1], "tensor_split": "0,1"}, [first] * 9),
        ({"device": "none"}, [HOST] * 9),
    ):
        engine = on_workers(**flags)
        assert layers_of(engine) == expected
        result = greedy(engine)
        assert result.tokens == greedy(plain).tokens
        assert result.stats.acceptance_length > 1.3


def test_too_many_shares(on_workers):
    with pytest.raises(Eagle3Error, match="--tensor-split has 2 shares"):
        on_workers(tensor_split="1,1")


def test_the_drafter_leaves_the_host_only_when_told_to(on_workers, worker_names):
    local, remote = on_workers(), on_workers(device_draft=worker_names[1])
    assert (needs(local, worker_names[1]), remote.fit.footprint[worker_names[1], DRAFTER] > 0) == (0, True)
    assert needs(on_workers(device_draft=worker_names[1], n_gpu_layers_draft=0), worker_names[1]) == 0
    assert greedy(remote).tokens == greedy(local).tokens


def test_experts_and_overridden_tensors_stay_on_the_host(on_workers, worker_names, tiny, tmp_path):
    target, experts_of_a_layer = make_target("qwen3moe", tiny, tmp_path), 3 * 4 * 32 * 64 * 4
    whole = on_workers(target)
    for flags, layers in (
        ({"n_cpu_moe": 3}, 3),
        ({"cpu_moe": True}, 8),
        ({"override_tensor": r"[25]\..*_exps=CPU"}, 2),
    ):
        engine = on_workers(target, **flags)
        moved = whole.fit.footprint[worker_names[0], WEIGHTS] - engine.fit.footprint[worker_names[0], WEIGHTS]
        assert moved == layers * experts_of_a_layer
        assert greedy(engine).tokens == greedy(whole).tokens


@pytest.mark.parametrize("flags", [{}, {"n_gpu_layers": 4}, {"cache_type_k": "q8_0"}, {"n_cpu_moe": 5}])
def test_the_estimate_for_a_device_is_what_llama_cpp_then_allocates(
    on_workers, worker_names, workers, tiny, tmp_path, caplog, flags
):
    target = make_target("qwen3moe", tiny, tmp_path) if "n_cpu_moe" in flags else tiny.target
    with caplog.at_level("DEBUG", "eagle3_gguf"):
        engine = on_workers(target, device_draft=worker_names[0], **flags)
    # The dry loads come first.
    loads = [index for index, line in enumerate(caplog.messages) if "loaded meta data" in line]
    real = "\n".join(caplog.messages[loads[-2] :])
    sizes = re.findall(rf"\[{workers[0]}\] +(model|KV|compute) buffer size = +([\d.]+) MiB", real)
    last_of_each = {
        (sum(kind == "KV" for kind, _ in sizes[:at]), part): size
        for at, (part, size) in enumerate(sizes)
        if part == "compute"
    }
    allocated = sum(
        map(float, [*last_of_each.values(), *(size for part, size in sizes if part != "compute")])
    )
    assert needs(engine, worker_names[0]) == pytest.approx(allocated * 2**20, rel=0.1)


@pytest.fixture
def leave_free(monkeypatch):
    """Sets the room on each device, by its name."""
    at = Device.at
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit._DEVICE_SPARE", 0)

    def leave_free(**sizes):
        def smaller(pointer):
            return replace(device := at(pointer), free=sizes.get(device.name, device.free))

        monkeypatch.setattr(Device, "at", smaller)

    return leave_free


def test_the_context_gives_way_first_then_layers_and_the_drafter_last(
    on_workers, worker_names, leave_free, plain, tiny, tmp_path, caplog
):
    long = edit_gguf(tiny.target, tmp_path / "long.gguf", {"llama.context_length": 32768})
    name = worker_names[0]
    whole, short = (on_workers(long, device_draft=name, ctx_size=size) for size in (None, 4096))
    assert (whole.ctx_size, whole.n_gpu_layers) == (8192, -1)

    leave_free(**{name: (needs(whole, name) + needs(short, name)) / 2})
    with caplog.at_level("INFO"):
        engine = on_workers(long, device_draft=name)
    assert (4096 < engine.ctx_size < 8192, engine.n_gpu_layers) == (True, -1)
    assert f"runs with -c {engine.ctx_size}." in caplog.text

    leave_free(**{name: (room := needs(short, name) - short.fit.footprint[name, CACHE] / 2)})
    engine = on_workers(long, device_draft=name)
    assert (engine.ctx_size, 0 < engine.n_gpu_layers < 9, engine.layout.draft_gpu_layers) == (4096, True, -1)
    assert needs(engine, name) <= room
    assert greedy(engine).tokens == greedy(plain).tokens
    with pytest.raises(Eagle3Error, match=rf"of {name}.* -ngl to {engine.n_gpu_layers}, which would fit"):
        on_workers(
            long,
            device_draft=name,
            ctx_size=4096,
            n_gpu_layers=engine.n_gpu_layers + 1,
            n_gpu_layers_draft=-1,
        )
    assert on_workers(long, device_draft=name, fit=False).ctx_size == 8192

    leave_free(**{name: 1})
    engine = on_workers(long, device_draft=name)
    assert (engine.n_gpu_layers, engine.layout.draft_gpu_layers) == (0, 0)


def test_experts_leave_a_device_before_layers_do(on_workers, worker_names, leave_free, tiny, tmp_path):
    target = make_target("qwen3moe", tiny, tmp_path)
    leave_free(**{worker_names[0]: needs(on_workers(target, n_cpu_moe=3), worker_names[0])})
    layout = on_workers(target).layout
    assert (layout.cpu_expert_layers, layout.gpu_layers) == (3, -1)


def test_a_device_whose_layers_lost_their_experts_takes_more_layers(
    on_workers, worker_names, leave_free, tiny, tmp_path
):
    # As in a real mixture, the experts must outweigh the buffers.
    settings, (layer,) = ARCHITECTURES["qwen3moe"]
    many = {name: [128, *shape[1:]] for name, shape in EXPERTS.items()}
    with patch.dict(ARCHITECTURES, qwen3moe=(settings | {"expert_count": 128}, [layer | many])):
        target = make_target("qwen3moe", tiny, tmp_path)
    even = on_workers(target, device=worker_names, tensor_split="1,1", n_cpu_moe=4, ctx_size=256)
    # An even split would now overflow the second, until nearly all the experts had left.
    room = sum(needs(even, name) for name in worker_names) / 2
    leave_free(**dict.fromkeys(worker_names, room))
    fitted, fixed = (
        on_workers(target, device=worker_names, ctx_size=256, tensor_split=each) for each in (None, "1,1")
    )
    assert fitted.layout.cpu_expert_layers < fixed.layout.cpu_expert_layers
    assert max(needs(fitted, name) for name in worker_names) <= room
    assert greedy(fitted).tokens == greedy(even).tokens


def test_a_card_that_is_not_used_is_not_asked_for_its_memory(workers, worker_names, monkeypatch):
    with ExitStack() as stack:
        cards = choose_layout(DeviceFlags.parse(rpc=workers), stack).placement.devices[:2]
        monkeypatch.setattr("eagle3_gguf.llama.devices.gpu_devices", lambda: [each.pointer for each in cards])
        for flags, expected in (
            ({"device": worker_names[1]}, cards[1:]),
            ({"n_gpu_layers": 0}, ()),
            ({}, cards),
        ):
            with patch.object(Device, "at", wraps=Device.at) as at:
                choose_layout(DeviceFlags.parse(**flags), stack)
            assert [call.args[0] for call in at.call_args_list] == [each.pointer for each in expected]


def test_workers_are_not_this_machines_gpus(worker_names):
    assert not {*worker_names} & {*gpu_pointers()}


def test_devices_share_layers_by_their_room(on_workers, worker_names, leave_free):
    leave_free(**{worker_names[0]: 2e9, worker_names[1]: 1e9})
    assert layers_of(on_workers(device=worker_names)).count(worker_names[0]) in (6, 7)


@pytest.mark.parametrize(("free", "room"), [(8 << 30, 7 << 30), (3 << 30, 2 << 30), (1 << 30, 1 << 29)])
def test_a_device_keeps_as_much_spare_as_under_llama_cpp(on_workers, worker_names, monkeypatch, free, room):
    at = Device.at
    monkeypatch.setattr(Device, "at", lambda pointer: replace(at(pointer), free=free))
    assert on_workers().fit.room[worker_names[0]] == room


@needs_kernels
def test_sliding_windows_give_way_on_a_device_before_the_context_or_any_layer(
    on_workers, worker_names, leave_free, tiny, tmp_path
):
    target, name, prompt = make_target("gemma3", tiny, tmp_path), worker_names[0], text_of(0, 700)
    whole = on_workers(target, batch_size=128)
    leave_free(**{name: needs(whole, name) - 1})
    engine = on_workers(target, batch_size=128)
    assert (whole.fit.setup.small_cache, engine.fit.setup.small_cache) == (False, True)
    assert (engine.ctx_size, engine.n_gpu_layers) == (whole.ctx_size, -1)
    assert engine.fit.footprint[name, CACHE] < whole.fit.footprint[name, CACHE] / 2
    result = greedy(engine, prompt, max_tokens=40)
    assert (result.tokens, result.stats.draft_n_accepted > 0) == (
        greedy(whole, prompt, max_tokens=40).tokens,
        True,
    )


@pytest.mark.parametrize(
    ("machine", "flags", "offloads"),
    [("arm64", {}, True), ("x86_64", {}, False), ("x86_64", {"n_gpu_layers": 99}, True)],
)
def test_an_intel_mac_uses_metal_only_when_asked(monkeypatch, machine, flags, offloads):
    card = Device(0, "MTL0", "a card", "MTL", 1, None, 8e9)
    monkeypatch.setattr("eagle3_gguf.loading.layout.default_gpus", lambda: [card])
    monkeypatch.setattr("platform.machine", lambda: machine)
    layout = choose_layout(DeviceFlags.parse(**flags), ExitStack())
    assert layout.placement.devices == layout.draft_placement.devices == (card,) * offloads
