"""Our kernels run the layers and the experts that stay on the CPU, here beside an RPC worker."""

import re

import pytest

from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.doctor.findings import examine
from eagle3_gguf.models.pass_size import multiplied_weights
from tests.support.architectures import make_target
from tests.support.generation import greedy
from tests.support.packed_models import packed_megabytes
from tests.support.systems import needs_kernels

pytestmark = needs_kernels


@pytest.mark.parametrize(
    ("architecture", "flags", "on_host"),
    [
        ("qwen2", {"n_gpu_layers": 3}, r"blk\.[0-5]\."),
        ("gemma2", {"n_gpu_layers": 1}, r"blk\."),  # Its embedding is also its head, which is offloaded.
        ("qwen3moe", {"cpu_moe": True}, "_exps"),
        ("qwen3moe", {"n_cpu_moe": 2, "n_gpu_layers": 8}, r"blk\.(0\.attn|[01]\..*_exps)"),
        ("qwen2", {"override_tensor": r"^output\.weight=CPU"}, r"^output\."),
    ],
)
def test_just_the_weights_that_stay_are_packed_and_the_text_is_the_same(
    on_workers, tiny, tmp_path, caplog, architecture, flags, on_host
):
    target = make_target(architecture, tiny, tmp_path)
    with caplog.at_level("DEBUG", "eagle3_gguf"):
        engine = on_workers(target, no_draft=True, **flags)
    weights = multiplied_weights(engine.prompter.model.header)
    staying = sum(each.end - each.offset for name, each in weights.items() if re.search(on_host, name))
    assert packed_megabytes(caplog.text) == pytest.approx(staying / 2**20, abs=0.011)
    drafting, stock = on_workers(target, **flags), on_workers(target, stock_kernels=True, **flags)
    assert (drafting.kernels != "stock", stock.kernels) == (True, "stock")
    ours, drafted, expected = (greedy(each, max_tokens=16).tokens for each in (engine, drafting, stock))
    assert ours == drafted == expected


def test_they_are_off_when_nothing_stays(on_workers):
    for flags in ({}, {"n_gpu_layers": 9}, {"cpu_moe": True}):  # The target has no experts.
        assert on_workers(**flags).kernels == "stock"
    assert on_workers(n_gpu_layers=8).kernels != "stock"


def test_doctor_counts_only_the_weights_that_stay(tiny, workers):
    def ours(layers):
        return examine(DeviceFlags.parse(rpc=workers[0], n_gpu_layers=layers), tiny.target)["weights"][
            "tuned"
        ]

    assert ours(9) == 0 < 2 * ours(7) == pytest.approx(ours(5))
