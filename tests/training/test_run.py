"""`train` learns on tiny targets, llama.cpp computes what was trained, and a kill loses little."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from eagle3_convert import convert_drafter, convert_target
from eagle3_convert.eagle3.packing import Pack, pack
from eagle3_convert.readers.gguf_rows import GgufRows
from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.reference.eagle3 import Eagle3Reference
from eagle3_gguf.training import export, objective
from eagle3_gguf.training.corpus import Corpus, TrainingBatch
from eagle3_gguf.training.existing_drafter import ExistingDrafter
from eagle3_gguf.training.network import Network, Texts, Unrolling
from eagle3_gguf.training.recipe import Hardware, Recipe, Shape
from eagle3_gguf.training.run import run_training
from eagle3_gguf.training.shards import open_shards
from eagle3_gguf.training.tables import Tables
from tests.support import tiny_models
from tests.support.commands import assert_refused, run_cli
from tests.support.draft_trace import errors_by_depth, relative_error, trace_drafts
from tests.support.generation import greedy
from tests.support.gguf_files import edit_gguf
from tests.support.prompts import PROMPT, random_cases
from tests.support.transformers_pass import transformers_pass

RECIPE = Recipe(max_tokens=48, epochs=3, vocabulary=256, outtype="f32")
CASES = random_cases(200)
ONE_THREAD = Hardware(threads=1, device="cpu")


def trained_in(folder, target, recipe=RECIPE, cases=CASES, **options):
    return run_training(target, cases, folder, recipe, ONE_THREAD, **options)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Trains a drafter that is narrower than its target, and gives both."""
    folder = tmp_path_factory.mktemp("trained")
    checkpoint = tiny_models.target(hidden_size=128).save(folder / "target")
    convert_target(checkpoint, folder / "wide.gguf", "f32")
    result = trained_in(folder / "drafter", folder / "wide.gguf", replace(RECIPE, width=64))
    return checkpoint, folder / "wide.gguf", result


def acceptance_length(target, drafter):
    with Engine(target, drafter, chain=3, threads=1) as engine:
        stats = [greedy(engine, case.prompt).stats for case in random_cases(8, seed=1)]
    return 1 + sum(each.draft_n_accepted for each in stats) / sum(each.rounds for each in stats)


@pytest.mark.slow
def test_acceptance_rises_with_training(wide, tmp_path):
    _, target, result = wide
    barely = trained_in(tmp_path, target, replace(RECIPE, width=64, epochs=0.01))
    assert barely.data == result.data
    assert acceptance_length(target, barely.drafter) < 1.3
    assert acceptance_length(target, result.drafter) > 1.8


def test_a_run_leaves_its_figures_a_plot_and_no_state(wide):
    folder, data = wide[2].drafter.parent, wide[2].data
    checks = json.loads((folder / "training.json").read_text())["checks"]
    assert [len(check["accuracy"]) for check in checks] == [3] * 6
    assert checks[-1]["accuracy"][0] > checks[0]["accuracy"][0] + 0.1
    assert (folder / "training.png").read_bytes().startswith(b"\x89PNG")
    assert not list(data.glob("fit-*"))


def test_the_checkpoint_has_the_keys_and_tensors_that_vllm_reads(wide):
    folder = wide[2].drafter.parent
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(wide[1])
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 3
    assert (config["speculators_model_type"], config["eagle_aux_hidden_state_layer_ids"]) == (
        "eagle3",
        [2, 6, 7],
    )
    assert (config["target_hidden_size"], config["transformer_layer_config"]["hidden_size"]) == (128, 64)
    assert config["norm_before_fc"] is config["norm_before_residual"] is True
    layer = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    layer += ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    names = [f"layers.0.{name}" for name in layer] + ["fc", "input_norm", "norm", "embed_tokens", "lm_head"]
    assert set(tensors) == {f"{name}.weight" for name in names} | {"d2t", "t2d"}
    assert (tensors["d2t"] + torch.arange(256)).tolist() == tensors["t2d"].nonzero()[:, 0].tolist()


@torch.no_grad()
def trainers_logits(network, tables, tokens, features, path):
    """Returns the logits as the fit computes them: inside a batch, with text that goes on past the draft."""
    text = torch.tensor([*tokens[1:], *path, 5, 6])
    padded = torch.cat([torch.from_numpy(features), torch.randn(len(path) + 2, features.shape[1])])
    positions = torch.arange(len(text))
    texts = Texts(
        network.scaled(torch.cat([padded.flip(0), padded])), tables.embedding[text.repeat(2)].float(),
        positions.repeat(2), [len(text)] * 2,
    )  # fmt: skip
    unrolling = Unrolling(network, texts)
    steps = [unrolling.first(torch.tensor([1, len(text), len(text) + len(features) - 1]))]
    for _ in path:
        steps.append(unrolling.deeper(steps[-1]))
    logits = torch.full((len(steps), len(tables.embedding)), -torch.inf)
    logits[:, tables.tokens] = (
        torch.stack([network.outputs(each)[-1] for each in steps]) @ tables.head.float().T
    )
    return logits.numpy()


def worst_error(network, tables, trace, features):
    return max(
        relative_error(
            logits,
            trainers_logits(
                network, tables, trace.tokens[:length], features[: length - 1], logits[:-1].argmax(1).tolist()
            ),
        )
        for length, logits in trace.drafts.items()
    )


def tapped(checkpoint, tokens, taps):
    states = transformers_pass(checkpoint, tokens)[1]
    return np.concatenate([states[tap] for tap in taps], axis=1)


@pytest.mark.parametrize("norms", [True, False])
def test_the_trainers_logits_are_llama_cpps_and_the_references(wide, tmp_path, norms):
    checkpoint, target, _ = wide
    torch.manual_seed(0)
    network = Network(Shape(64, 3 * 128, 96, 4, 2, 64, 1e8, 1e-5, norms, norms))
    for weights in network.state_dict().values():
        weights.copy_((weights * (0.5 + torch.rand_like(weights))).bfloat16())
    tables = Tables(*(torch.randn(rows, 64).bfloat16() for rows in (288, 96)), torch.arange(0, 288, 3))
    export.write_checkpoint(
        tmp_path, network, tables, taps=[2, 6, 7], target=str(target), context=512, window=512
    )
    convert_drafter(tmp_path, None, tmp_path / "drafter.gguf", "f32")
    trace = trace_drafts(target, tmp_path / "drafter.gguf", PROMPT)
    features = tapped(checkpoint, trace.tokens, [2, 6, 7])
    assert worst_error(network, tables, trace, features) < 0.03
    assert max(errors_by_depth(trace, Eagle3Reference(tmp_path), features)) < 0.03
    network.shape = replace(network.shape, rope_base=1e4)
    assert worst_error(network, tables, trace, features) > 0.3


@pytest.mark.parametrize("name", ["good", "random"])
def test_init_reads_a_drafter_back_as_llama_cpp_runs_it(tiny, name):
    existing = ExistingDrafter(getattr(tiny, name), GgufRows(tiny.target))
    trace = trace_drafts(tiny.target, getattr(tiny, name), PROMPT)
    features = tapped(tiny.folder, trace.tokens, existing.taps)
    assert worst_error(existing.network(), existing.tables(), trace, features) < 0.03


@pytest.mark.slow
def test_init_adapts_a_drafter_to_a_fine_tune(wide, tmp_path):
    model, random = tiny_models.target(hidden_size=128), np.random.default_rng(3)
    for name in model.tensors:
        if name.endswith("down_proj.weight"):
            model.tensors[name] += random.normal(0, 0.03, model.tensors[name].shape).astype(np.float32)
    convert_target(model.save(tmp_path / "tuned"), tuned := tmp_path / "tuned.gguf", "f32")
    recipe = replace(RECIPE, vocabulary=None, epochs=2)
    adapted = trained_in(tmp_path / "adapted", tuned, recipe, init=wide[2].drafter.parent)
    assert acceptance_length(tuned, adapted.drafter) > acceptance_length(tuned, wide[2].drafter) + 0.1


def test_a_sample_of_the_head_stands_for_all_of_it(wide, monkeypatch):
    existing, corpus = ExistingDrafter(wide[2].drafter, GgufRows(wide[1])), Corpus(open_shards(wide[2].data))
    sample = next(corpus.batches(1, 0))[0]
    rows = TrainingBatch.of(
        [replace(sample, record=sample.record[: sample.prompt_length + 3])], torch.device("cpu")
    )
    network, tables = Network(existing.shape), existing.tables()
    monkeypatch.setattr(objective, "DEPTH", 1)
    losses = []
    for negatives in (256, 48):
        monkeypatch.setattr(objective, "_SAMPLED_RIVALS", negatives)
        scorer = objective.Objective(network, tables, corpus.token_weights(288), 0)
        torch.manual_seed(0)
        losses.append(np.mean([scorer.loss(rows, 0).item() for _ in range(60)]))
    assert 0 < abs(losses[0] - losses[1]) < 0.3


# This runs the command, saves at every chance, and exits with no clean-up at the nth call of a method.
KILLED = """
import os, sys
from eagle3_gguf.cli.main import main
from eagle3_gguf.training import collect, generation, muon, trainer
collect.SHARD_SECONDS = trainer.SAVE_SECONDS = 0
owner = {"collect": generation.Answerer, "fit": muon.Muon}[sys.argv.pop(1)]
step, calls = owner.step, list(range(int(sys.argv.pop(1))))
owner.step = lambda *given: (calls.pop(), step(*given))[1] if calls else os._exit(137)
main()
"""


@pytest.mark.slow
def test_both_stages_go_on_after_a_kill(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLE3_GGUF_CACHE", str(tmp_path / "cache"))  # A winner must not reach other tests.
    (tmp_path / "my prompts.txt").write_text("\n".join(case.prompt for case in CASES[:80]))
    data, output = tmp_path / "data", tmp_path / "it's here"
    flags = ["-m", tiny.target, "--prompts", tmp_path / "my prompts.txt", "--data", data, "-o", output]
    flags += ["-t", 1, "-n", 16, "--epochs", 3, "--device", "cpu"]

    def killed(stage, calls):
        command = [sys.executable, "-c", KILLED, stage, calls, "train", *flags]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert done.returncode == 137, done.stderr
        return [key for shard in open_shards(data) for key in shard.keys.tolist()]

    first = killed("collect", 35)
    (data / ".eagle3-abc.partial").write_bytes(b"half a shard")
    both = killed("fit", 6)
    assert 0 < len(first) < len(both) == len(set(both)) == 80
    assert both[: len(first)] == first
    assert not output.exists()
    assert not list(data.glob("*.partial"))

    assert_refused(run_cli("train", *flags, "-o", tiny.good_folder), "already holds a model")
    done = run_cli("train", *flags)
    assert "Resuming the fit after step 6" in done.stderr
    assert "held-out accuracy by depth" in done.stderr
    assert done.stderr.count("The default drafter is the lookup alone.") == 1
    assert done.stderr.count("Verdict: ") == 1
    assert not [phrase for phrase in ("layout", "Drafting with", "drafts alone") if phrase in done.stderr]
    assert done.stdout == f"{output / 'target-eagle3-Q4_0.gguf'}\n"
    unbroken = tmp_path / "unbroken"
    trained_in(unbroken, tiny.target, Recipe(max_tokens=16, epochs=3), CASES[:80], data_folder=data)
    ours, expected = (load_file(folder / "model.safetensors") for folder in (output, unbroken))
    assert all(torch.equal(ours[name], expected[name]) for name in expected)


def test_the_fit_ends_with_its_time(wide, tmp_path, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("eagle3_gguf.training.trainer.monotonic", lambda: next(ticks))  # one for each step
    trained_in(tmp_path, wide[1], replace(RECIPE, width=64, fit_minutes=0.1))
    last = json.loads((tmp_path / "training.json").read_text())["checks"][-1]
    assert last["minutes"] == 0.1
    assert 6 * 256 <= last["answer_tokens"] < 6 * 310


def test_a_pack_and_its_target_give_the_drafter_back(wide, tmp_path):
    _, target, result = wide
    pack(result.drafter, target, packed := tmp_path / "drafter.eagle3-pack")
    convert_target(wide[0], quantised := tmp_path / "q4.gguf", "q4_0")
    Pack(packed).unpack(GgufRows(target), tmp_path / "again.gguf")
    original, again = GgufRows(result.drafter), GgufRows(tmp_path / "again.gguf")
    assert again.header.metadata == original.header.metadata
    for name in set(original.header.tensors) - {"d2t"}:
        bound = 0.1 if name in ("output.weight", "token_embd.weight") else 0  # they are rebuilt at 4 bits
        assert np.linalg.norm(again.read(name) - original.read(name)) <= bound * np.linalg.norm(
            original.read(name)
        )
    assert Pack(packed).is_for(GgufRows(quantised))
    assert acceptance_length(target, tmp_path / "again.gguf") > 1.8
    convert_target(
        tiny_models.target(hidden_size=128, seed=4).save(tmp_path / "other"), other := tmp_path / "o.gguf"
    )
    with pytest.raises(Eagle3Error, match="not made of this target's rows"):
        pack(result.drafter, other, packed)


def test_mistakes_are_refused_before_anything_is_lost(tiny, wide, tmp_path):
    def refused(
        phrase, folder=tmp_path / "out", recipe=RECIPE, cases=CASES[:8], target=tiny.target, **options
    ):
        with pytest.raises(Eagle3Error, match=phrase):
            trained_in(folder, target, recipe, cases, **options)

    (tmp_path / "file").write_text("mine")
    normed = edit_gguf(tiny.good, tmp_path / "normed.gguf", {"eagle3.host.steps": ["norm_output"]})
    refused("already holds a model", shutil.copytree(wide[2].drafter.parent, tmp_path / "done"))
    refused("already holds a model", tiny.folder)
    refused("as --init", recipe=Recipe(), init=tiny.target)
    refused("Cannot write to", tmp_path / "file" / "out")
    refused("Cannot make.*--data", data_folder=tmp_path / "file")
    refused("There are 2 answers", cases=CASES[:2])
    refused("is a drafter, not a target", target=tiny.good)
    refused("the target's is 64", recipe=replace(RECIPE, width=128))
    refused("leaves no room", recipe=replace(RECIPE, ctx_size=40))
    refused("Drop --width and --vocabulary", init=tiny.good)
    refused("uses norm output", recipe=Recipe(), init=normed)
    refused("for another target", recipe=Recipe(), init=wide[2].drafter)
    with FileLock(tmp_path / ".lock"):
        refused("Another run is using", data_folder=tmp_path)
    with pytest.raises(Eagle3Error, match=r"no device 'tpu'.*cpu"):
        run_training(tiny.target, CASES, tmp_path / "out", RECIPE, Hardware(device="tpu"))
    assert not (tmp_path / "out").exists()
