"""A drafter in EXL3 converts to its decoded weights and drafts as they do, or is refused by name."""

import numpy as np
import pytest
import torch

from eagle3_convert import Eagle3Error, convert_drafter, convert_target
from eagle3_convert.inspection import inspect
from eagle3_convert.readers import trellis
from tests.support import tiny_blocks, tiny_models
from tests.support.block_drafters import BUILDERS, converted, drive, errors, opened, reference_of
from tests.support.commands import run_cli
from tests.support.eagle3_variants import NESTED
from tests.support.exl3 import in_exl3, marker
from tests.support.gguf_files import read_gguf


def with_fc_bias(model):
    checkpoint = tiny_models.drafter(model, eagle_config={NESTED: [1, 3]})
    checkpoint.tensors["fc.weight"] = checkpoint.tensors["fc.weight"][:, :128]
    checkpoint.tensors["fc.bias"] = np.linspace(-1, 1, 64, dtype=np.float32)
    return checkpoint


# Most of their sizes are not multiples of 128, so most matrices are padded.
DRAFTERS = {
    "EAGLE-3": tiny_models.drafter,
    "EAGLE-3 of another width": lambda model: tiny_models.drafter(
        model, embedding=True, reduced=False, hidden_size=160, target_hidden_size=64
    ),
    "EAGLE-3 with two taps and a bias": with_fc_bias,
    **{kind: BUILDERS[kind] for kind in ("dflash", "speculators", "v4", "v4.1")},
}


@pytest.fixture(scope="module")
def deepseek(tiny):
    return in_exl3(tiny_blocks.deepseek(tiny.model))


@pytest.mark.parametrize("kind", DRAFTERS)
def test_the_gguf_is_that_of_the_decoded_weights(tiny, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("eagle3_convert.writers.writer._VALUES_AT_ONCE", 5000)
    (fields, tensors), (expected_fields, expected) = (
        read_gguf(converted(checkpoint, tiny.target, tmp_path / name)[1])
        for name, checkpoint in zip(("exl3", "plain"), in_exl3(DRAFTERS[kind](tiny.model)), strict=True)
    )
    assert (fields, list(tensors)) == (expected_fields, list(expected))
    for name, tensor in tensors.items():
        np.testing.assert_allclose(tensor.data, expected[name].data, atol=1e-5, err_msg=name, strict=True)


def logit_errors(tiny, deepseek, folder, outtype):
    """Returns each drafted row's largest error in a logit, against the reference on the decoded weights."""
    stored, plain = deepseek
    with opened(tiny.target, converted(stored, tiny.target, folder, outtype)[1]) as drafter:
        rounds = drive(drafter, gains=(3, 1, 9, 2))
    return errors(reference_of(plain.save(folder / "plain"), tiny.model), rounds)[:, 0]


# Rounding to 8 bits can change which experts a row gets, so Q8_0 is judged by its typical row.
@pytest.mark.parametrize(
    ("outtype", "summary", "tolerance"), [("f32", np.max, 0.02), ("q8_0", np.median, 0.5)]
)
def test_deepseek_drafts_as_the_reference_does(tiny, deepseek, tmp_path, outtype, summary, tolerance):
    assert summary(logit_errors(tiny, deepseek, tmp_path, outtype)) < tolerance
    types = {name: each.tensor_type.name for name, each in read_gguf(tmp_path / "drafter.gguf")[1].items()}
    assert types["blk.2.ffn_up_exps.weight"] == types["blk.0.attn_output_a.weight"] == outtype.upper()
    assert types["blk.0.ffn_gate_inp.weight"] == "F32"


def test_that_comparison_catches_one_codebook_taken_for_another(tiny, deepseek, tmp_path, monkeypatch):
    values = trellis.codebook_values
    monkeypatch.setattr(trellis, "codebook_values", lambda name: values(name.replace("mcg", "3inst")))
    assert np.median(logit_errors(tiny, deepseek, tmp_path, "f32")) > 2


def test_the_experts_may_stay_mxfp4_beside_exl3(tiny, deepseek, tmp_path):
    mixed = tiny_blocks.deepseek(tiny.model)
    experts = "mtp.1.ffn.experts."
    mixed.tensors = {name: each for name, each in mixed.tensors.items() if not name.startswith(experts)}
    mixed.tensors |= {name: each for name, each in deepseek[0].tensors.items() if name.startswith(experts)}
    tensors = read_gguf(converted(mixed, tiny.target, tmp_path, "q4_0")[1])[1]
    types = [tensors[f"blk.{stage}.ffn_up_exps.weight"].tensor_type.name for stage in range(3)]
    assert types == ["MXFP4", "Q4_0", "MXFP4"]


def test_inspect_reports_the_format_and_its_size(tiny, deepseek, tmp_path):
    eagle3 = in_exl3(tiny_models.as_speculators(tiny_models.drafter(tiny.model)))  # Its sizes are nested.
    for name, (stored, plain) in {"eagle3": eagle3, "v4.1": deepseek}.items():
        report = inspect(stored.save(tmp_path / name), tiny.target)
        expected = inspect(plain.save(tmp_path / f"plain {name}"), tiny.target)
        assert report["converts"]
        assert "EXL3" in report["types"]
        assert "I16" not in report["types"]
        assert report["draft_vocabulary"] == expected["draft_vocabulary"]
        own = [key for key in stored.tensors if name == "eagle3" or key.startswith("mtp.")]
        assert report["bytes"] == sum(stored.tensors[key].nbytes for key in own if "bias_vl" not in key)


@pytest.mark.parametrize("kind", [*DRAFTERS, "nested sizes"])
def test_inspect_does_not_count_the_padding(tiny, tmp_path, kind):
    build = DRAFTERS.get(kind, lambda model: tiny_models.as_speculators(tiny_models.drafter(model)))
    stored, plain = (
        inspect(checkpoint.save(tmp_path / name), tiny.target)
        for name, checkpoint in zip(("exl3", "plain"), in_exl3(build(tiny.model)), strict=True)
    )
    assert stored["parameters"] == plain["parameters"]


def test_a_folder_given_to_generate_is_converted(tiny, tmp_path):
    folder = in_exl3(tiny_models.drafter(tiny.model))[0].save(tmp_path / "drafter")
    common = ["generate", "Hi", "-m", tiny.target, "-n", 8, "-t", 1, "--temp", 0]
    done = run_cli(*common, "-md", folder, "--chain", 2, env={"EAGLE3_GGUF_CACHE": tmp_path / "cache"})
    assert done.returncode == 0, done.stderr
    assert len(list((tmp_path / "cache").glob("drafter*.gguf"))) == 1


def words(*shape):
    return torch.zeros(shape, dtype=torch.int16)


MUL1 = torch.from_numpy(marker("mul1")["mul1"])
# Each replaces or removes tensors of a layer that has 128 outputs, 256 inputs and the mul1 codebook.
FAULTS = [
    ({"trellis": None}, "is damaged: its trellis is missing"),
    ({"suh": None}, "is damaged: its suh is missing"),
    ({"svh": torch.ones(64)}, "is damaged: its svh is F32 of shape [64]"),
    ({"svh": None, "sv": words(7)}, "is damaged: its sv is I16 of shape [7]"),
    ({"trellis": words(16, 8, 64).int()}, "is damaged: its trellis is I32"),
    ({"trellis": words(16, 4, 64)}, "is damaged: its trellis is I16 of shape [16, 4, 64]"),
    ({"trellis": words(0, 8, 64)}, "is damaged: its trellis"),
    ({"weight": torch.ones(64, 192)}, "is damaged: it also has an ordinary weight"),
    ({"mcg": MUL1.clone()}, "is damaged: it names two codebooks"),
    ({"mul1": torch.ones(2)}, "is damaged: its mul1 is F32"),
    ({"mul1": MUL1 + 2}, "not supported: it has the codebook mul1 with another multiplier, 0x83dcd12f"),
    ({"mul1": None, "mul2": MUL1}, "not supported: it has a tensor called mul2"),
    ({"trellis": words(16, 8, 72)}, "not supported: it has 4.5 bits"),
    ({"trellis": words(16, 8, 144)}, "not supported: it has 9 bits"),
    ({"trellis": words(16, 8, 40), "mul1": None}, "2.5 bits for each weight, with the codebook 3inst"),
    ({"trellis": words(16, 64)}, "not supported: it has a two-dimensional trellis"),
    ({"trellis": words(16, 16, 64), "svh": torch.ones(256)}, "has shape [256, 192] instead of [64, 192]"),
    ({"svh": torch.full((128,), torch.nan)}, "non-finite"),
]


def refusal(tiny, checkpoint, folder):
    with pytest.raises(Eagle3Error) as caught:
        convert_drafter(checkpoint.save(folder / "source"), tiny.target, folder / "out.gguf")
    assert not (folder / "out.gguf").exists()
    return str(caught.value)


@pytest.fixture
def plain_but_for_fc(tiny):
    checkpoint = tiny_blocks.dflash(tiny.model)
    del checkpoint.tensors["fc.weight"]
    layer = {"trellis": words(16, 8, 64), "suh": torch.ones(256), "svh": torch.ones(128), "mul1": MUL1}
    checkpoint.tensors |= {f"fc.{part}": each for part, each in layer.items()}
    return checkpoint


@pytest.mark.parametrize(("changes", "phrase"), FAULTS)
def test_a_damaged_or_unknown_layer_is_named(tiny, plain_but_for_fc, tmp_path, changes, phrase):
    tensors = plain_but_for_fc.tensors | {f"fc.{part}": each for part, each in changes.items()}
    plain_but_for_fc.tensors = {name: each for name, each in tensors.items() if each is not None}
    message = refusal(tiny, plain_but_for_fc, tmp_path)
    assert phrase in message
    assert "fc" in message.replace(str(tmp_path), "")


def test_the_codebook_in_the_config_must_be_known_and_marked(tiny, plain_but_for_fc, tmp_path):
    plain_but_for_fc.config["quantization_config"] = {"codebook": "mul1"}
    converted(plain_but_for_fc, tiny.target, tmp_path / "good")
    del plain_but_for_fc.tensors["fc.mul1"]
    assert "marks that codebook" in refusal(tiny, plain_but_for_fc, tmp_path)
    plain_but_for_fc.config["quantization_config"] = {"codebook": "mul2"}
    assert "not supported" in refusal(tiny, plain_but_for_fc, tmp_path)


@pytest.mark.parametrize("lost", ["mtp.1.attn.wo_a.slice.1", "mtp.2.ffn.experts.3.w2"])
def test_a_lost_slice_or_expert_is_named(tiny, deepseek, tmp_path, lost):
    stored = deepseek[0]
    tensors = {name: each for name, each in stored.tensors.items() if not name.startswith(lost)}
    message = refusal(tiny, tiny_blocks.BlockCheckpoint(stored.config, tensors), tmp_path)
    assert f"{lost}.weight is missing" in message


def test_a_target_in_exl3_is_called_that_even_if_its_config_is_silent(tmp_path):
    stored, _ = in_exl3(tiny_models.target(num_hidden_layers=2))
    del stored.config["quantization_config"]
    with pytest.raises(Eagle3Error, match=r"EXL3 weights .* only for drafters"):
        convert_target(stored.save(tmp_path / "target"), tmp_path / "out.gguf")
