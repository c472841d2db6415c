"""`list` shows each store's models with the drafters that a run would give them, and `pull` fetches both."""

import json

import pytest

from eagle3_convert.files.inputs import describe_size
from eagle3_gguf.loading.listing import list_stored, local_models, local_models_with_drafters
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models import general, known
from eagle3_gguf.models.trained import keep_trained_drafter
from tests.support.commands import assert_refused, run_cli
from tests.support.gguf_files import edit_gguf
from tests.support.hub import answer
from tests.support.stores import add_as_llama_cpp, add_to_lm_studio, add_to_ollama, write

LIBRARY = "registry.ollama.ai/library"


def pull(name, draft=None):
    sources = ModelSources.locate(name, draft, no_draft=False)
    sources.drafter_file()
    return sources.target_file(), sources.default


def test_every_store_is_listed_with_no_network_and_each_name_gives_its_file(here, tiny, versions, tmp_path):
    env, studio = here.env, here.env["EAGLE3_GGUF_LM_STUDIO"]
    pull("org/target", "org/drafter")
    pull("org/t-GGUF")
    encoder = edit_gguf(tiny.target, tmp_path / "e.gguf", {"llama.pooling_type": 1}).read_bytes()
    add_to_ollama(env["OLLAMA_MODELS"], f"{LIBRARY}/tiny/1b", model=versions[2])
    add_to_ollama(env["OLLAMA_MODELS"], f"{LIBRARY}/embed/latest", model=encoder)
    add_to_ollama(env["OLLAMA_MODELS"], f"{LIBRARY}/cloud/latest")
    add_as_llama_cpp(env["HF_HUB_CACHE"], "org/shared", "a.gguf", versions[0])
    unnamed = write(env["LLAMA_CACHE"] / "from-a-url.gguf", versions[0])
    add_to_lm_studio(studio, "org/t-GGUF", "t-Q4_K_M.gguf", versions[0])
    add_to_lm_studio(studio, "org/cut", "a.gguf", versions[0][:-9])
    add_to_lm_studio(studio, "org/cut", "mmproj-F16.gguf", versions[0])
    here.asked.clear()
    rows = list_stored()
    assert [(each.owner, each.name, each.kind) for each in rows] == [
        ("eagle3-gguf", "org/drafter", "checkpoint"),
        ("eagle3-gguf", "org/drafter:Q8_0", "drafter"),
        ("eagle3-gguf", "org/t-GGUF/t-Q4_K_M.gguf", "model"),
        ("eagle3-gguf", "org/target", "checkpoint"),
        ("eagle3-gguf", "org/target:Q8_0", "model"),
        ("Hugging Face", "org/shared/a.gguf", "model"),
        ("LM Studio", "org/cut/a.gguf", "damaged"),
        ("LM Studio", "org/t-GGUF/t-Q4_K_M.gguf", "model"),
        ("Ollama", "embed:latest", "embedding model"),
        ("Ollama", "tiny:1b", "model"),
        ("llama.cpp", str(unnamed), "model"),
    ]
    assert not here.asked
    assert rows[3].size == sum(map(len, here.repos["org/target"].values()))
    runnable = local_models()
    assert len(runnable) == 5
    here.go_offline()
    for each in runnable:
        assert (pull(each.name)[0], each.size) == (each.path, each.path.stat().st_size)


def test_the_listed_drafter_is_the_one_that_a_run_takes(
    here, tiny, versions, targets_with_heads, monkeypatch
):
    def check(name, expected):
        path, default = pull(name)
        assert (default and default.description.partition(" (")[0]) == expected
        assert [each.drafter for each in local_models() if each.path == path] == [expected]
        return path

    check("org/target", None)
    monkeypatch.setattr(known, "KNOWN_TARGETS", (known.KnownTarget("org/target", 64, 8, "org/drafter"),))
    monkeypatch.setattr(general, "GENERAL_DRAFTERS", (general.GeneralDrafter("org/target", "Q5_0", 0),))
    monkeypatch.setattr(general.GeneralDrafter, "imatrix", None)
    check("org/target", "the published drafter org/drafter")
    check("org/t-GGUF", "the small model target")
    here.repos["org/t-GGUF"]["eagle3-t-Q8_0.gguf"] = tiny.good.read_bytes()
    path = check("org/t-GGUF", "org/t-GGUF/eagle3-t-Q8_0.gguf")
    (drafter,) = [own for each, own in local_models_with_drafters() if each.path == path]
    assert drafter.read_bytes() == tiny.good.read_bytes()
    keep_trained_drafter(path, tiny.good)
    check("org/t-GGUF", "the drafter that you trained")
    with_head = next(iter(targets_with_heads.values()))
    add_to_ollama(here.env["OLLAMA_MODELS"], f"{LIBRARY}/headed/latest", model=with_head.read_bytes())
    check("headed", "the model's own MTP head")


@pytest.mark.slow
def test_pull_list_generate_and_rm_as_commands(hub, tiny):
    def run(*arguments, offline=1):
        return run_cli(*arguments, env=hub.env | {"HF_HUB_OFFLINE": offline})

    pulled = run("pull", "hf.co/org/target", "-md", "org/drafter", offline=0)
    assert [line.split()[0] for line in pulled.stdout.splitlines()] == ["Model", "Drafter"], pulled.stderr
    done = hub.generate("-m", "org/target", "-md", "org/drafter", "-t", 1, HF_HUB_OFFLINE="1")
    assert answer(done)["stats"]["draft_n"] > 0
    assert "Converting" not in done.stderr
    add_to_ollama(hub.env["OLLAMA_MODELS"], f"{LIBRARY}/tiny/1b", model=tiny.target.read_bytes())
    size = describe_size(tiny.target.stat().st_size)
    assert (
        " ".join(run("list").stdout.splitlines()[-1].split())
        == f"tiny:1b model {size} Ollama the lookup alone"
    )
    assert_refused(run("rm", "tiny:1b"), "ollama rm tiny:1b")
    assert run("rm", "org/target", "org/drafter").stdout.count("Removed org/") == 4
    assert [each["name"] for each in json.loads(run("list", "--json").stdout)["models"]] == ["tiny:1b"]
