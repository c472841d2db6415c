"""`rm` removes what we converted or downloaded, and never a file of another program."""

import shutil

import huggingface_hub
import pytest

from eagle3_convert import Eagle3Error
from eagle3_convert.readers.sources import locate
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.cache import cached_drafter
from eagle3_gguf.models.inventory import OURS, stored_models
from eagle3_gguf.models.removal import remove
from tests.support.hub import commit_of
from tests.support.stores import (
    add_as_llama_cpp,
    add_as_older_llama_cpp,
    add_to_lm_studio,
    add_to_ollama,
    contents,
    write,
)


def gguf_of(name):
    return ModelSources.locate(name, None, no_draft=True).target_file()


def ours():
    return [each.name for each in stored_models() if each.owner == OURS]


def test_a_tag_removes_one_file_and_a_repository_all_of_its_own(here):
    for name in ("org/t-GGUF", "org/t-GGUF:Q8_0", "org/target", "org/target:F16"):
        gguf_of(name)
    remove(["hf.co/org/t-GGUF:q8_0", "org/target:F16"])
    assert ours() == ["org/t-GGUF/t-Q4_K_M.gguf", "org/target", "org/target:Q8_0"]
    assert len(list(here.env["HF_HUB_CACHE"].glob("*t-GGUF/blobs/*"))) == 1
    assert not huggingface_hub.scan_cache_dir(here.env["HF_HUB_CACHE"]).warnings
    remove(["https://huggingface.co/org/t-GGUF", "org/target"])
    assert not list(here.env["HF_HUB_CACHE"].glob("models--*"))
    assert not contents(here.cache)


def test_an_older_commit_is_listed_and_removed_by_itself(here, versions):
    gguf_of("org/t-GGUF")
    gguf_of("org/target")
    old = [commit_of(here.repos[repo])[:7] for repo in ("org/t-GGUF", "org/target")]
    here.repos["org/t-GGUF"]["t-Q4_K_M.gguf"] = versions[2]
    here.repos["org/target"]["README.md"] = b"News."
    latest = [gguf_of("org/t-GGUF"), gguf_of("org/target")]
    assert [name for name in ours() if "@" in name] == [
        f"org/t-GGUF/t-Q4_K_M.gguf@{old[0]}",
        f"org/target@{old[1]}:Q8_0",
    ]
    remove([f"org/t-GGUF/t-Q4_K_M.gguf@{old[0]}", f"org/target@{old[1]}"])
    assert ours() == ["org/t-GGUF/t-Q4_K_M.gguf", "org/target", "org/target:Q8_0"]
    here.go_offline()
    assert [gguf_of("org/t-GGUF"), gguf_of("org/target")] == latest
    assert gguf_of("org/target:F16").is_file()  # The blobs that both commits linked to are still there.


def test_naming_the_main_branch_spares_other_revisions(here, versions):
    old = commit_of(here.repos["org/t-GGUF"])
    pinned = gguf_of(f"org/t-GGUF@{old}")
    here.repos["org/t-GGUF"]["t-Q4_K_M.gguf"] = versions[2]
    latest = gguf_of("org/t-GGUF")
    remove(["https://huggingface.co/org/t-GGUF/blob/main/t-Q4_K_M.gguf"])
    assert (pinned.exists(), latest.exists()) == (True, False)


def test_other_programs_models_are_refused_by_every_name(here, versions):
    env = here.env
    blob = add_to_ollama(env["OLLAMA_MODELS"], "registry.ollama.ai/library/tiny/latest", model=versions[2])
    studio = add_to_lm_studio(env["EAGLE3_GGUF_LM_STUDIO"], "org/t-GGUF", "t-Q4_K_M.gguf", versions[0])
    add_as_older_llama_cpp(env["LLAMA_CACHE"], "org/old", "a.gguf", versions[0])
    add_as_llama_cpp(env["LLAMA_CACHE"], "org/new", "a.gguf", versions[0])
    add_as_llama_cpp(env["HF_HUB_CACHE"], "org/shared", "a.gguf", versions[0])
    users = write(here.cache / "mine-202501011200-Q4_K_M.gguf", versions[0])
    assert gguf_of("org/t-GGUF") == studio
    gguf_of("org/target")
    before = contents(env["HF_HOME"])
    for name, message in {
        "tiny": "ollama rm tiny:latest",
        str(blob): "belongs to Ollama",
        "org/t-GGUF": "belongs to LM Studio",
        str(studio): "belongs to LM Studio",
        "org/old": "belongs to llama.cpp",
        "org/new/a.gguf": "belongs to llama.cpp",
        "org/shared": "hf cache rm model/org/shared",
        **dict.fromkeys([str(users), users.name, str(here.cache), "", "*", "org/targe"], "no cached model"),
    }.items():
        with pytest.raises(Eagle3Error, match=f"Nothing was removed.*{message}"):
            remove(["org/target", name])
    assert contents(env["HF_HOME"]) == before


def test_our_download_stays_once_another_program_uses_its_repository(here, versions):
    path, commit = gguf_of("org/t-GGUF"), commit_of(here.repos["org/t-GGUF"])
    assert add_as_llama_cpp(here.env["HF_HUB_CACHE"], "org/t-GGUF", path.name, versions[0], commit) == path
    with pytest.raises(Eagle3Error, match="another program may use it"):
        remove(["org/t-GGUF"])
    converted = gguf_of("org/target")
    huggingface_hub.hf_hub_download("org/target", "config.json")  # as transformers does
    write(
        here.env["HF_HUB_CACHE"] / "models--org--target/refs/main",
        commit_of(here.repos["org/target"]).encode(),
    )
    before = contents(here.env["HF_HUB_CACHE"])
    assert [each.kind for each in remove(["org/target"]).kept] == ["checkpoint"]
    assert not converted.exists()
    assert contents(here.env["HF_HUB_CACHE"]) == before


def test_what_another_program_fetched_by_commit_is_not_ours_though_we_ran_it(here, versions):
    def fetch(name):
        return huggingface_hub.hf_hub_download(
            "org/t-GGUF", name, revision=commit_of(here.repos["org/t-GGUF"])
        )

    fetch("t-Q8_0.gguf")
    theirs, replaced = gguf_of("org/t-GGUF:Q8_0"), gguf_of("org/t-GGUF")
    assert ours() == ["org/t-GGUF/t-Q4_K_M.gguf"]
    replaced.unlink()
    write(replaced, versions[2])
    assert ours() == []
    replaced.unlink()
    gguf_of("org/t-GGUF")
    remove(["org/t-GGUF"])
    assert (theirs.read_bytes(), replaced.exists()) == (versions[1], False)


def test_a_folders_conversion_goes_with_its_drafter_and_the_folder_stays(here, tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny.folder, tmp_path / "mine")
    monkeypatch.chdir(tmp_path)
    before, kept = contents(tmp_path / "mine"), gguf_of("mine:F16")
    cached_drafter(locate(tiny.good_folder), locate(gguf_of("mine")))
    assert [each.kind for each, _ in remove(["mine:q8_0"]).removed] == ["model", "drafter"]
    assert list(here.cache.glob("*.gguf")) == [kept]
    remove(["./mine/"])
    assert not list(here.cache.glob("*.gguf"))
    assert contents(tmp_path / "mine") == before


def test_without_their_checkpoints_the_conversions_still_run(here):
    def files():
        sources = ModelSources.locate("org/target", "org/drafter", no_draft=False)
        return sources.target_file(), sources.drafter_file()

    converted = files()
    remove(["org/target:Q8_0", "org/drafter"], checkpoint_only=True)
    here.sent.clear()
    assert files() == converted
    here.go_offline()
    assert files() == converted
    assert not here.sent
    assert not list(here.env["HF_HUB_CACHE"].rglob("*.safetensors"))


def test_a_conversion_of_the_first_release_is_removed_by_its_file_name(here, versions):
    path = write(here.cache / "target-0123456789ab-Q8_0.gguf", versions[0])
    assert ours() == [str(path)]
    remove([path.name])
    assert not path.exists()
