"""Placing, fitting and transfers, on devices whose memory is not the host's: two RPC workers."""

import random
import re
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from unittest.mock import patch

import pytest

import device_check
import traffic
from architectures import ARCHITECTURES, EXPERTS, make_target
from eagle3_convert import Eagle3Error
from eagle3_gguf import Engine
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.ggml.bindings import gpu_names
from eagle3_gguf.llama import cache_types
from eagle3_gguf.llama.device_top_k import DeviceTopK
from eagle3_gguf.llama.devices import HOST, Device, gpu_pointers
from eagle3_gguf.llama.footprint import CACHE, DRAFTER, WEIGHTS
from eagle3_gguf.loading.layer_split import layer_counts
from eagle3_gguf.loading.layout import choose_layout
from eagle3_gguf.process.library import has_gpu
from support import PROMPT, edit_gguf, greedy
from systems import WINDOWS, needs_kernels


@pytest.fixture(scope="module")
def names(workers):
    with ExitStack() as stack:
        yield [
            device.name
            for device in choose_layout(DeviceFlags.parse(rpc=workers), stack).placement.devices[:2]
        ]


@pytest.fixture
def start(tiny, workers, names):
    with ExitStack() as stack:

        def start(target=tiny.target, **flags):
            flags = {"rpc": workers, "device": names[0], "threads": 1} | flags
            return stack.enter_context(Engine(target, tiny.good, **flags))

        yield start


def needs(engine, name):
    return sum(size for (device, _), size in engine.fit.footprint.items() if device == name)


def layers_of(engine):
    return engine.prompter.model.layer_devices


def test_the_device_check_passes_on_workers(workers, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["device_check.py", "--rpc", ",".join(workers)])
    assert device_check.main() == 0
    printed = capsys.readouterr().out
    assert "two GPUs" in printed
    assert WINDOWS or "nothing is ranked there" not in printed


def test_layers_go_where_the_flags_say(start, names, plain):
    first, second = names
    for flags, expected in (
        ({}, [first] * 9),
        ({"n_gpu_layers": 3}, [HOST] * 6 + [first] * 3),
        ({"device": names, "tensor_split": "2,1"}, [first] * 6 + [second] * 3),
        ({"device": names[::-1], "tensor_split": "0,1"}, [first] * 9),
        ({"device": "none"}, [HOST]),
    ):
        engine = start(**flags)
        assert layers_of(engine) == expected or {*layers_of(engine)} == {*expected} == {HOST}
        result = greedy(engine)
        assert result.tokens == greedy(plain).tokens
        assert result.stats.acceptance_length > 1.3


def test_a_cache_type_that_a_device_cannot_write(start, names, monkeypatch):
    """A worker says yes to everything, and Vulkan no to FP8."""
    assert greedy(start(cache_type_v="f8_e4m3")).tokens
    ask = cache_types.call
    monkeypatch.setattr(
        cache_types, "call", lambda name, *given: "supports" not in name and ask(name, *given)
    )
    with pytest.raises(Eagle3Error, match=f"{names[0]} cannot keep a cache in f8_e4m3. Use -ctv"):
        start(cache_type_v="f8_e4m3")


def test_too_many_shares(start):
    with pytest.raises(Eagle3Error, match="--tensor-split has 2 shares"):
        start(tensor_split="1,1")


def test_the_drafter_leaves_the_host_only_when_told_to(start, names):
    local, remote = start(), start(device_draft=names[1])
    assert (needs(local, names[1]), remote.fit.footprint[names[1], DRAFTER] > 0) == (0, True)
    assert needs(start(device_draft=names[1], n_gpu_layers_draft=0), names[1]) == 0
    assert greedy(remote).tokens == greedy(local).tokens


def test_experts_and_overridden_tensors_stay_on_the_host(start, names, tiny, tmp_path):
    target, experts_of_a_layer = make_target("qwen3moe", tiny, tmp_path), 3 * 4 * 32 * 64 * 4
    whole = start(target)
    for flags, layers in (
        ({"n_cpu_moe": 3}, 3),
        ({"cpu_moe": True}, 8),
        ({"override_tensor": r"[25]\..*_exps=CPU"}, 2),
    ):
        engine = start(target, **flags)
        moved = whole.fit.footprint[names[0], WEIGHTS] - engine.fit.footprint[names[0], WEIGHTS]
        assert moved == layers * experts_of_a_layer
        assert greedy(engine).tokens == greedy(whole).tokens


@pytest.mark.parametrize("flags", [{}, {"n_gpu_layers": 4}, {"cache_type_k": "q8_0"}, {"n_cpu_moe": 5}])
def test_the_estimate_for_a_device_is_what_llama_cpp_then_allocates(
    start, names, workers, tiny, tmp_path, caplog, flags
):
    target = make_target("qwen3moe", tiny, tmp_path) if "n_cpu_moe" in flags else tiny.target
    with caplog.at_level("DEBUG", "eagle3_gguf.process.library"):
        engine = start(target, device_draft=names[0], **flags)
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
    assert needs(engine, names[0]) == pytest.approx(allocated * 2**20, rel=0.1)


@pytest.fixture
def leave_free(monkeypatch):
    """Sets the room on each device, by its name."""
    at = Device.at
    monkeypatch.setattr("eagle3_gguf.loading.memory_fit._SPARE_SHARE", 0)

    def leave_free(**sizes):
        def smaller(pointer):
            return replace(device := at(pointer), free=sizes.get(device.name, device.free))

        monkeypatch.setattr(Device, "at", smaller)

    return leave_free


def test_the_context_gives_way_first_then_layers_and_the_drafter_last(
    start, names, leave_free, plain, tiny, tmp_path, caplog
):
    long = edit_gguf(tiny.target, tmp_path / "long.gguf", {"llama.context_length": 32768})
    name = names[0]
    whole, short = (start(long, device_draft=name, ctx_size=size) for size in (None, 4096))
    assert (whole.ctx_size, whole.n_gpu_layers) == (8192, -1)

    leave_free(**{name: (needs(whole, name) + needs(short, name)) / 2})
    with caplog.at_level("INFO"):
        engine = start(long, device_draft=name)
    assert (4096 < engine.ctx_size < 8192, engine.n_gpu_layers) == (True, -1)
    assert f"runs with -c {engine.ctx_size}." in caplog.text

    leave_free(**{name: (room := needs(short, name) - short.fit.footprint[name, CACHE] / 2)})
    engine = start(long, device_draft=name)
    assert (engine.ctx_size, 0 < engine.n_gpu_layers < 9, engine.layout.draft_gpu_layers) == (4096, True, -1)
    assert needs(engine, name) <= room
    assert greedy(engine).tokens == greedy(plain).tokens
    with pytest.raises(Eagle3Error, match=rf"of {name}.* -ngl to {engine.n_gpu_layers}, which would fit"):
        start(
            long,
            device_draft=name,
            ctx_size=4096,
            n_gpu_layers=engine.n_gpu_layers + 1,
            n_gpu_layers_draft=-1,
        )
    assert start(long, device_draft=name, fit=False).ctx_size == 8192

    leave_free(**{name: 1})
    engine = start(long, device_draft=name)
    assert (engine.n_gpu_layers, engine.layout.draft_gpu_layers) == (0, 0)


def test_experts_leave_a_device_before_layers_do(start, names, leave_free, tiny, tmp_path):
    target = make_target("qwen3moe", tiny, tmp_path)
    leave_free(**{names[0]: needs(start(target, n_cpu_moe=3), names[0])})
    layout = start(target).layout
    assert (layout.cpu_expert_layers, layout.gpu_layers) == (3, -1)


def test_a_device_whose_layers_lost_their_experts_takes_more_layers(start, names, leave_free, tiny, tmp_path):
    # As in a real mixture, the experts must outweigh the buffers.
    settings, (layer,) = ARCHITECTURES["qwen3moe"]
    many = {name: [128, *shape[1:]] for name, shape in EXPERTS.items()}
    with patch.dict(ARCHITECTURES, qwen3moe=(settings | {"expert_count": 128}, [layer | many])):
        target = make_target("qwen3moe", tiny, tmp_path)
    even = start(target, device=names, tensor_split="1,1", n_cpu_moe=4, ctx_size=256)
    # An even split would now overflow the second, until nearly all the experts had left.
    room = sum(needs(even, name) for name in names) / 2
    leave_free(**dict.fromkeys(names, room))
    fitted, fixed = (start(target, device=names, ctx_size=256, tensor_split=each) for each in (None, "1,1"))
    assert fitted.layout.cpu_expert_layers < fixed.layout.cpu_expert_layers
    assert max(needs(fitted, name) for name in names) <= room
    assert greedy(fitted).tokens == greedy(even).tokens


@pytest.mark.parametrize("seed", range(20))
def test_every_layer_gets_a_device_and_the_bytes_follow_the_rooms(seed):
    chance = random.Random(seed)
    sizes = [chance.choice([0, 1, 20]) for _ in range(chance.randint(1, 60))] + [1]
    rooms = [chance.choice([0, 1, 3]) for _ in range(chance.randint(1, 5))] + [2]
    counts = layer_counts(sizes, rooms)
    assert (sum(counts), min(counts) >= 0) == (len(sizes), True)
    for end, count, room in zip(accumulate(counts), counts, rooms, strict=True):
        assert sum(sizes[end - count : end]) == pytest.approx(sum(sizes) * room / sum(rooms), abs=max(sizes))


def test_a_card_that_is_not_used_is_not_asked_for_its_memory(workers, names, monkeypatch):
    with ExitStack() as stack:
        cards = choose_layout(DeviceFlags.parse(rpc=workers), stack).placement.devices[:2]
        monkeypatch.setattr("eagle3_gguf.llama.devices.gpu_devices", lambda: [each.pointer for each in cards])
        for flags, expected in (({"device": names[1]}, cards[1:]), ({"n_gpu_layers": 0}, ()), ({}, cards)):
            with patch.object(Device, "at", wraps=Device.at) as at:
                choose_layout(DeviceFlags.parse(**flags), stack)
            assert [call.args[0] for call in at.call_args_list] == [each.pointer for each in expected]


def test_workers_are_not_this_machines_gpus(names):
    assert has_gpu() == bool(gpu_names())
    assert not {*names} & {*gpu_pointers()}


def test_devices_share_layers_by_their_room(start, names, leave_free):
    leave_free(**{names[0]: 2e9, names[1]: 1e9})
    assert layers_of(start(device=names)).count(names[0]) in (6, 7)


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 0, "repeat_penalty": 1.5},
        {},
        {"top_k": 0},
        {"top_k": 100, "temperature": 2},
    ],
)
def test_ranking_on_the_device_changes_no_answer(start, monkeypatch, sampling):
    ranked = start(chain=3).generate(PROMPT, max_tokens=40, seed=3, **sampling)
    monkeypatch.setenv("EAGLE3_GGUF_HOST_LOGITS", "1")
    assert start(chain=3).generate(PROMPT, max_tokens=40, seed=3, **sampling).tokens == ranked.tokens


@needs_kernels
def test_a_device_that_ranks_wrongly_is_not_trusted(start, plain, monkeypatch, caplog):
    ranking = DeviceTopK._ranking
    monkeypatch.setattr(
        DeviceTopK, "_ranking", lambda self, rows, count: ranking(self, rows._replace(columns=64), count)
    )
    assert greedy(start()).tokens == greedy(plain).tokens
    assert "ranks logits wrongly" in caplog.text


@needs_kernels
def test_a_greedy_round_moves_under_2_mb_with_a_large_vocabulary(start_worker, tmp_path, monkeypatch):
    files = traffic.make_files(tmp_path)
    with traffic.behind_a_relay(files) as running:
        counts = traffic.count(*running, rounds=16)
    assert counts["drafts"] > 4
    assert counts["most bytes"] < 2e6
    assert counts["target's reuse"] > 0.7
    monkeypatch.setenv("EAGLE3_GGUF_HOST_LOGITS", "1")
    with traffic.behind_a_relay(files) as running:
        assert traffic.count(*running, rounds=2)["most bytes"] > 2e6
