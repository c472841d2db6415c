"""Hugging Face ids are downloaded and converted once, here from a stand-in for the hub on loopback."""

import sys

import pytest

from eagle3_convert import convert_target
from eagle3_convert.files.inputs import describe_size
from eagle3_gguf.models.defaults import DEFAULT_MODEL
from tests.support import tiny_blocks, tiny_models
from tests.support.commands import assert_refused, run_cli
from tests.support.gguf_files import arithmetic_of, edit_gguf, read_gguf
from tests.support.hub import answer
from tests.support.serving import start_server


@pytest.mark.slow
def test_ids_are_converted_once_and_then_work_offline(hub):
    models = ["-m", "org/target", "-md", "org/drafter"]
    first = answer(hub.generate(*models))
    assert first["stats"]["draft_n"] > 0
    converted = {path: path.stat().st_mtime_ns for path in hub.cache.glob("*.*")}
    assert [read_gguf(path)[0]["general.file_type"] for path in converted] == [7, 7]  # Q8_0
    hub.sent.clear()
    assert answer(hub.generate(*models))["tokens"] == first["tokens"]
    assert not hub.sent
    hub.stop()
    assert answer(hub.generate(*models))["tokens"] == first["tokens"]
    assert {path: path.stat().st_mtime_ns for path in hub.cache.glob("*.*")} == converted


def test_a_new_commit_is_converted_again(hub, tmp_path):
    before = answer(hub.generate("-m", "org/target"))
    hub.publish("org/target", tiny_models.target(seed=5).save(tmp_path / "retrained"))
    assert answer(hub.generate("-m", "org/target"))["tokens"] != before["tokens"]


def test_a_k_quant_goes_through_llama_cpps_quantiser(hub, tmp_path):
    hub.publish(
        "org/wide", tiny_models.target(hidden_size=256, intermediate_size=256).save(tmp_path / "wide")
    )
    assert len(answer(hub.generate("-m", "org/wide:q4_k_m"))["tokens"]) == 8
    (converted,) = hub.cache.glob("*.*")
    assert {tensor.tensor_type.name for tensor in read_gguf(converted)[1].values()} == {"F32", "Q4_K", "Q6_K"}
    assert_refused(hub.generate("-m", "org/wide:Q9"), "Q9", "Q4_K_M")


def test_converting_a_drafter_fetches_none_of_the_targets_weights(tiny, hub, tmp_path):
    done = run_cli(
        "convert", tiny.good_folder, "--target", "org/target", "-o", tmp_path / "d.gguf", env=hub.env
    )
    assert done.returncode == 0, done.stderr
    assert hub.sent.keys() == {"config.json", "tokenizer.json", "tokenizer_config.json"}


def test_of_a_deepseek_checkpoint_only_the_drafters_shards_are_fetched(tiny, hub, tmp_path):
    hub.publish("org/deepseek", tiny_blocks.deepseek(tiny.model).save(tmp_path / "whole"))
    done = run_cli("convert", "org/deepseek", "-o", tmp_path / "d.gguf", env=hub.env)
    assert "--spec-type draft-dspark" in done.stdout, done.stderr
    shards = sorted(name for name in hub.sent if name.endswith(".safetensors"))
    assert shards == [f"model-0000{number}-of-00004.safetensors" for number in (2, 3, 4)]


@pytest.mark.parametrize("ranges", [True, False])
def test_of_a_target_gguf_only_the_header_is_fetched(tiny, hub, tmp_path, ranges):
    convert_target(
        tiny_models.target(intermediate_size=2048).save(tmp_path / "t"), tmp_path / "t.gguf", "f32"
    )
    long_header = edit_gguf(
        tmp_path / "t.gguf", tmp_path / "long.gguf", {"general.description": "x" * 1_500_000}
    )
    hub.repos["org/t-GGUF"], hub.ranges = {"t-F32.gguf": long_header.read_bytes()}, ranges
    arguments = [
        tiny.good_folder,
        "--target",
        "org/t-GGUF:F32",
        "-o",
        tmp_path / "d.gguf",
        "--outtype",
        "f32",
    ]
    done = run_cli("convert", *arguments, env=hub.env)
    assert "llama-server -hf org/t-GGUF:F32 " in done.stdout
    assert (tmp_path / "d.gguf").read_bytes() == tiny.good.read_bytes()
    assert not list((tmp_path / "home").rglob("*.gguf"))
    assert not ranges or hub.sent["t-F32.gguf"] < long_header.stat().st_size / 4


@pytest.mark.slow
def test_a_gguf_repository_gives_just_the_tagged_file_or_its_splits(tiny, hub, tmp_path):
    (tmp_path / "splits").mkdir()
    edit_gguf(tiny.target, tmp_path / "splits" / "t-F16.gguf", split_max_tensors=40)
    splits = {f"F16/{path.name}": path.read_bytes() for path in sorted((tmp_path / "splits").iterdir())}
    decoys = dict.fromkeys(["mmproj-Q4_K_M.gguf", "t-BF16.gguf", "t-IQ4_K_M.gguf", "t-Q8_0.gguf"], b"decoy")
    files = {"eagle3-t-Q4_K_M.gguf": tiny.good.read_bytes(), "t.q4_k_m.gguf": tiny.target.read_bytes()}
    hub.repos["org/t-GGUF"] = {"config.json": b"{}"} | decoys | splits | files

    whole = answer(hub.generate("-m", "org/t-GGUF:Q4_K_M", "-md", "none"))
    assert hub.sent.keys() == {"t.q4_k_m.gguf"}
    hub.sent.clear()
    assert answer(hub.generate("-m", "org/t-GGUF", "-md", "org/t-GGUF"))["stats"]["draft_n"] > 0
    assert hub.sent.keys() == {"eagle3-t-Q4_K_M.gguf"}
    hub.sent.clear()
    assert answer(hub.generate("-m", "org/t-GGUF:F16"))["tokens"] == whole["tokens"]
    assert hub.sent.keys() == splits.keys()
    assert_refused(hub.generate("-m", "org/t-GGUF:Q4_K"), "no Q4_K file", "t-Q8_0.gguf")


@pytest.fixture
def with_sidecars(hub, tiny, gemma):
    """Publishes the tiny target beside its drafter and an assistant, which does not suit it."""
    files = {"t-Q4_K_M": tiny.target, "eagle3-t-Q8_0": tiny.good, "mtp-t-Q8_0": gemma.assistant}
    hub.repos["org/t-GGUF"] = {f"{name}.gguf": path.read_bytes() for name, path in files.items()}
    hub.repos["org/t-GGUF"]["eagle3-t-BF16.gguf"] = b"decoy"
    return hub


def downloaded(hub):
    return sorted(path.name for path in hub.env["HF_HUB_CACHE"].rglob("*.gguf"))


@pytest.mark.slow
def test_a_drafter_in_the_targets_repository_is_announced_and_works_offline(with_sidecars):
    hub, drafter = with_sidecars, "org/t-GGUF/eagle3-t-Q8_0.gguf"
    first = hub.generate("-m", "org/t-GGUF")
    assert answer(first)["stats"]["draft_n"] > 0
    assert "mtp-t-Q8_0.gguf is not available, so drafts come from the next best drafter" in first.stderr
    assert f"Unless you give -md none, drafts come from {drafter}: a download of" in first.stderr
    assert downloaded(hub) == ["eagle3-t-Q8_0.gguf", "t-Q4_K_M.gguf"]
    later = hub.generate("-m", "org/t-GGUF", HF_HUB_OFFLINE="1")
    assert answer(later)["tokens"] == answer(first)["tokens"]
    assert later.stderr.splitlines()[1:] == [f"Drafting with {drafter} and the lookup."]


@pytest.mark.slow
def test_a_sidecar_that_will_not_load_or_is_a_full_model_does_not_stop_the_target(hub, tiny, tmp_path):
    broken = edit_gguf(tiny.good, tmp_path / "broken.gguf", tensors={"blk.0.ffn_up.weight": None})
    files = {"t-Q8_0": tiny.target, "t-mtp-Q8_0": tiny.target, "eagle3-t-Q8_0": broken}
    hub.repos["org/t-GGUF"] = {f"{name}.gguf": path.read_bytes() for name, path in files.items()}
    done = hub.generate("-m", "org/t-GGUF")
    assert answer(done)["tokens"]
    assert "eagle3-t-Q8_0.gguf is not available, so drafts come from the lookup alone" in done.stderr
    assert "t-mtp-Q8_0.gguf" not in downloaded(hub)


@pytest.mark.slow
def test_spec_type_picks_the_sidecar_or_says_that_there_is_none(
    with_sidecars, tiny, gemma, tmp_path, monkeypatch
):
    hub = with_sidecars
    eagle3 = edit_gguf(tiny.good, tmp_path / "eagle3.gguf", {"eagle3.target_block_count": None})
    files = {"t-Q4_K_M.gguf": gemma.target.read_bytes(), "eagle3-t-Q8_0.gguf": eagle3.read_bytes()}
    hub.repos["org/g-GGUF"] = hub.repos["org/t-GGUF"] | files
    hub.repos["org/bare-GGUF"] = {"t-Q4_K_M.gguf": hub.repos["org/t-GGUF"]["t-Q4_K_M.gguf"]}
    for key, value in hub.env.items():
        monkeypatch.setenv(key, str(value))

    def log_of(*flags):
        with start_server(*flags, "-t", 1) as server:
            return server.log.read_text()

    # Both drafters of this repository suit its model, and the assistant is the default.
    assert "Drafting with org/g-GGUF/mtp-t-Q8_0.gguf" in (log := log_of("-hf", "org/g-GGUF"))
    assert "--spec-type" not in log
    for flags in ((), ("-hfd", "org/g-GGUF")):
        log = log_of("-hf", "org/g-GGUF", *flags, "--spec-type", "draft-eagle3")
        assert "Drafting with org/g-GGUF/eagle3-t-Q8_0.gguf" in log
    log = log_of("-hf", "org/bare-GGUF", "--spec-type", "draft-eagle3")
    assert "Warning: --spec-type draft-eagle3 has no effect, because there is no drafter" in log
    refused = run_cli("serve", "-hf", "org/t-GGUF", "--spec-type", "draft-dspark", "--port", 0)
    assert_refused(refused, "the drafter is draft-eagle3", "dspark-*.gguf")


@pytest.mark.slow
def test_a_gated_repository(hub):
    hub.gated.add("org/target")
    assert_refused(hub.generate("-m", "org/target"), "gated", "HF_TOKEN", "path of a GGUF file")
    assert answer(hub.generate("-m", "org/target", HF_TOKEN="hf_test"))["tokens"]


def test_a_missing_repository(hub):
    assert_refused(hub.generate("-m", "org/absent"), "org/absent", "spelling")


@pytest.mark.slow
def test_no_network(hub):
    assert_refused(hub.generate("-m", "org/target", HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE", "Unset it")
    hub.stop()
    assert_refused(hub.generate("-m", "org/target"), "org/target", "network", "path of a GGUF file")


@pytest.mark.slow
def test_with_no_network_a_partial_download_is_not_taken_for_the_repository(tiny, hub, tmp_path):
    def fetch_all_but_the_weights():
        assert run_cli(
            "convert", tiny.good_folder, "--target", "org/target", "-o", tmp_path, env=hub.env
        ).stdout

    fetch_all_but_the_weights()
    assert_refused(hub.generate("-m", "org/target", HF_HUB_OFFLINE="1"), "Cannot download org/target")
    complete = answer(hub.generate("-m", "org/target"))
    hub.repos["org/target"]["README.md"] = b"A newer commit."
    fetch_all_but_the_weights()
    assert answer(hub.generate("-m", "org/target", HF_HUB_OFFLINE="1"))["tokens"] == complete["tokens"]


@pytest.mark.slow
def test_a_download_that_is_cut_can_be_tried_again(hub):
    hub.cut.add("model.safetensors")
    assert_refused(hub.generate("-m", "org/target"), "Cannot download org/target", "try again")
    assert not list(hub.cache.glob("*.*"))
    hub.cut.clear()
    assert answer(hub.generate("-m", "org/target"))["tokens"]


@pytest.mark.slow
def test_a_drafter_in_a_subfolder(hub, tiny, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny.random_folder.iterdir()}
    hub.repos["org/one"] = {f"full/{name}": data for name, data in files.items()}
    hub.repos["org/two"] = hub.repos["org/one"] | {"small/config.json": b"{}"}
    arguments = ["--target", tiny.target, "--outtype", "f32", "-o", tmp_path]
    assert_refused(run_cli("convert", "org/two", *arguments, env=hub.env), "org/two/full, org/two/small")
    assert_refused(run_cli("convert", "org/two/large", *arguments, env=hub.env), "no checkpoint in large/")
    for source, name in (("org/one", "one-full"), ("org/two/full", "two-full")):
        assert run_cli("convert", source, *arguments, env=hub.env).returncode == 0
        assert arithmetic_of(tmp_path / f"{name}-F32.gguf") == arithmetic_of(tiny.random)


@pytest.mark.slow
def test_the_default_models_size_is_announced_before_its_download(hub):
    hub.repos[DEFAULT_MODEL] = hub.repos["org/target"]
    size = describe_size(sum(map(len, hub.repos[DEFAULT_MODEL].values())))
    done = hub.generate()
    assert answer(done)["tokens"]
    assert done.stderr.splitlines()[0].endswith(f"{DEFAULT_MODEL}: a download of {size}.")
    assert "a download of" not in hub.generate().stderr


# The command, knowing of one published drafter, for the tiny target.
KNOWING = """
from eagle3_gguf.models import known
known.KNOWN_TARGETS = (known.KnownTarget("org/target", 64, 8, "org/drafter"),)
from eagle3_gguf.cli.main import main
main()
"""


@pytest.mark.slow
def test_a_published_drafter_is_announced_and_fetched_for_its_target_alone(tiny, hub, tmp_path):
    def generate(model, *flags):
        arguments = ["generate", "Hi", "-n", 8, "--temp", 0, "--json", "-m", model, *flags]
        return run_cli(*arguments, env=hub.env, command=[sys.executable, "-c", KNOWING])

    tuned = edit_gguf(tiny.target, tmp_path / "target.gguf", {"general.name": "Target Roleplay"})
    assert_refused(generate(tuned, "--chain", 2), "--chain needs a drafter")
    files = hub.repos.pop("org/drafter")
    without = generate(tiny.target)
    assert "Warning: The drafter for target is not available" in without.stderr
    assert not hub.sent

    hub.repos["org/drafter"] = files
    done = generate(tiny.target, "--chain", 2)
    assert "published drafter" in done.stderr.splitlines()[0]
    assert "org/drafter: a download of" in done.stderr.splitlines()[0]
    assert answer(done)["tokens"] == answer(without)["tokens"]
    assert answer(generate("org/target", "--chain", 2))["stats"]["draft_n_accepted"] > 0

    assert run_cli("rm", "--checkpoint-only", "org/drafter", env=hub.env).returncode == 0
    later = generate(tiny.target, "--chain", 2)
    assert answer(later)["tokens"] == answer(done)["tokens"]
    assert "a download of" not in later.stderr


# The command, with the tiny target as the general drafter of every model. Its importance matrix is empty.
WITH_GENERAL = """
import os, numpy
from eagle3_gguf.models import general
numpy.savez(imatrix := os.environ["IMATRIX"])
general.GeneralDrafter.imatrix = imatrix
general.GENERAL_DRAFTERS = (general.GeneralDrafter("org/target", "Q5_0", 0),)
from eagle3_gguf.cli.main import main
main()
"""


@pytest.mark.slow
def test_the_general_drafter_is_announced_and_fetched_once_unless_declined_or_offline(tiny, hub, tmp_path):
    def generate(*flags, **env):
        arguments = ["generate", "Hi", "-n", 16, "--temp", 0, "--json", "-m", tiny.target, *flags]
        env = hub.env | env | {"IMATRIX": tmp_path / "imatrix.npz"}
        return run_cli(*arguments, env=env, command=[sys.executable, "-c", WITH_GENERAL])

    declined, offline = generate("-md", "none"), generate(HF_HUB_OFFLINE="1")
    assert "so drafts come from the lookup alone" in offline.stderr
    assert answer(offline)["tokens"] == answer(declined)["tokens"]
    assert not hub.sent

    first = generate()
    assert "org/target: a download of" in first.stderr.splitlines()[0]
    hub.stop()
    later = generate()
    assert later.stderr == "Drafting with the small model target and the lookup.\n"
    assert answer(later)["tokens"] == answer(declined)["tokens"]
    assert answer(later)["stats"]["draft_n_accepted"] > 0
