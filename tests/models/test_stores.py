"""What Ollama, llama.cpp and LM Studio have downloaded is used in place. None of the three is run."""

import json
import logging
import os
import sys
from pathlib import Path

import pytest

from eagle3_convert import Eagle3Error
from eagle3_convert.readers import ollama, stores
from eagle3_convert.readers.sources import locate
from tests.support.gguf_files import edit_gguf
from tests.support.stores import (
    add_as_llama_cpp,
    add_as_older_llama_cpp,
    add_to_lm_studio,
    add_to_ollama,
    contents,
    store_variables,
    write,
)

LIBRARY = "registry.ollama.ai/library"


def add_as_ollama(store, repo, file, data):
    return add_to_ollama(store, f"hf.co/{repo}/{file.removesuffix('.gguf').rpartition('-')[2]}", model=data)


PROGRAMS = {
    "llama.cpp": ("HF_HUB_CACHE", add_as_llama_cpp),
    "llama.cpp with LLAMA_CACHE": ("LLAMA_CACHE", add_as_llama_cpp),
    "older llama.cpp": ("LLAMA_CACHE", add_as_older_llama_cpp),
    "LM Studio": ("EAGLE3_GGUF_LM_STUDIO", add_to_lm_studio),
    "Ollama": ("OLLAMA_MODELS", add_as_ollama),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_download_is_used_online_and_offline_and_left_as_it_was(here, versions, program):
    variable, add = PROGRAMS[program]
    path = add(here.env[variable], "org/t-GGUF", "t-Q8_0.gguf", versions[1])
    before = contents(here.env[variable])
    assert locate("org/t-GGUF/t-Q8_0.gguf").fetch() == path
    for _ in ("online", "offline"):
        found = locate("org/t-GGUF:Q8_0")
        assert (found.header.text("general.name"), found.bytes_to_download(), found.fetch()) == ("b", 0, path)
        here.go_offline()
    assert locate("org/t-GGUF").fetch() == path
    for name in ("org/t-GGUF:Q4_K_M", "org/t-GGUF@v1:Q8_0", "org/t"):
        with pytest.raises(Eagle3Error, match="Cannot download"):
            locate(name)
    assert not here.sent
    assert contents(here.env[variable]) == before


@pytest.mark.parametrize("program", PROGRAMS)
def test_another_file_of_the_same_name_and_size_is_not_used(here, versions, program):
    variable, add = PROGRAMS[program]
    assert len(versions[2]) == len(versions[1])
    path = add(here.env[variable], "org/t-GGUF", "t-Q8_0.gguf", versions[2])
    assert locate("org/t-GGUF:Q8_0").fetch().read_bytes() == versions[1]
    assert path.read_bytes() == versions[2]


def test_a_copy_is_hashed_once_until_it_changes(here, versions, caplog):
    caplog.set_level(logging.INFO, "eagle3_convert")
    path = add_to_lm_studio(here.env["EAGLE3_GGUF_LM_STUDIO"], "Org/T-GGUF", "t-Q4_K_M.gguf", versions[0])
    assert locate("org/t-GGUF").fetch() == locate("org/t-GGUF").fetch() == path
    assert caplog.text.count("against the hub's hash") == 1
    path.write_bytes(versions[2])
    os.utime(path, (1, 1))
    assert locate("org/t-GGUF").fetch().read_bytes() == versions[0]


def test_a_split_copy_is_used_only_when_it_is_whole(here, tiny, tmp_path):
    folder = here.env["EAGLE3_GGUF_LM_STUDIO"] / "org" / "split"
    folder.mkdir(parents=True)
    edit_gguf(tiny.target, folder / "t.gguf", split_max_tensors=40)
    here.publish("org/split", folder)
    first, *_, last = sorted(folder.iterdir())
    assert locate("org/split").fetch() == first
    last.unlink()
    assert here.env["HF_HUB_CACHE"] in locate("org/split").fetch().parents


def test_a_copy_serves_for_a_gated_repository_and_for_one_that_is_not_on_the_hub(here, versions):
    here.gated.add("org/t-GGUF")
    for repo in ("org/t-GGUF", "me/imported"):
        path = add_to_lm_studio(here.env["EAGLE3_GGUF_LM_STUDIO"], repo, "t-Q4_K_M.gguf", versions[0])
        assert locate(repo).fetch() == path


def test_ollamas_names_need_no_network(here, versions):
    store = here.env["OLLAMA_MODELS"]
    latest = add_to_ollama(store, f"{LIBRARY}/tiny3.1/latest", model=versions[0], template=b"{{ .Prompt }}")
    small = add_to_ollama(store, f"{LIBRARY}/tiny3.1/1b-q8_0", model=versions[1], projector=b"vision")
    own = add_to_ollama(store, "registry.ollama.ai/someone/tuned/1b", model=versions[2])
    add_to_ollama(store, "hf.co/org/t-GGUF/Q8_0", model=versions[2])
    for name, blob in {
        "tiny3.1": latest,
        "Tiny3.1:1B-Q8_0": small,
        f"{LIBRARY}/tiny3.1:latest": latest,
        "https://ollama.com/library/tiny3.1:1b-q8_0": small,
        "someone/tuned:1b": own,
        "hf.co/org/t-GGUF:Q8_0": own,
    }.items():
        assert locate(name).fetch() == blob, name
    for name in ("tiny3.1:70b", "ollama.com/library/absent"):
        with pytest.raises(Eagle3Error, match=r"Ollama has already pulled, such as .*tiny3\.1:1b-q8_0"):
            locate(name)
    assert not here.asked


def test_the_hub_comes_first_for_a_short_id_that_ollama_also_has(here, versions):
    for repo in ("org/t-GGUF", "someone/tuned"):
        blob = add_to_ollama(
            here.env["OLLAMA_MODELS"], f"registry.ollama.ai/{repo}/latest", model=versions[2]
        )
    assert locate("org/t-GGUF").fetch().read_bytes() == versions[0]
    assert locate("ollama.com/org/t-GGUF").fetch() == locate("someone/tuned").fetch() == blob


def test_what_ollama_would_add_to_a_model_is_not_dropped_in_silence(here, versions, caplog):
    store = here.env["OLLAMA_MODELS"]
    add_to_ollama(store, f"{LIBRARY}/pirate/latest", model=versions[0], system=b"Talk like a pirate.")
    locate("pirate")
    assert "ollama show --modelfile pirate:latest" in caplog.text
    add_to_ollama(store, f"{LIBRARY}/lora/latest", model=versions[0], adapter=b"weights")
    add_to_ollama(store, f"{LIBRARY}/cloud/latest")
    add_to_ollama(store, f"{LIBRARY}/pruned/latest", model=versions[1]).unlink()
    write(store / "manifests" / LIBRARY / "cut" / "latest", b'{"layers": [')
    odd = {"layers": [3, {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:/../.."}]}
    write(store / "manifests" / LIBRARY / "odd" / "latest", json.dumps(odd).encode())
    for name, message in {
        "lora": "LoRA adapter",
        "cloud": "not stored as one GGUF",
        "pruned": "ollama pull pruned:latest",
        "cut": "not valid JSON",
        "odd": "are missing",
    }.items():
        with pytest.raises(Eagle3Error, match=message):
            locate(name)


def test_the_suite_reads_none_of_the_users_stores(tmp_path_factory):
    folders = [*ollama._stores(), stores._llama_cpp_cache(), *stores._lm_studio_folders()]
    assert all(tmp_path_factory.getbasetemp() in folder.parents for folder in folders)


@pytest.fixture
def home(here, tmp_path, monkeypatch):
    """Gives an empty home folder, in which the stores are looked for at their usual places."""
    for variable in (*store_variables(tmp_path), "XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.delenv(variable, raising=False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "user"))
    monkeypatch.setattr(ollama, "SERVICE_STORE", tmp_path / "service")
    here.go_offline()
    return Path.home()


def test_the_usual_places(home, versions):
    caches = home / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    expected = {
        "own": add_to_ollama(home / ".ollama/models", f"{LIBRARY}/own/latest", model=versions[0]),
        "served": add_to_ollama(ollama.SERVICE_STORE, f"{LIBRARY}/served/latest", model=versions[0]),
        "org/a": add_as_older_llama_cpp(caches / "llama.cpp", "org/a", "a.gguf", versions[0]),
        "org/b": add_to_lm_studio(home / ".lmstudio/models", "org/b", "b.gguf", versions[0]),
        "org/c": add_to_lm_studio(home / ".cache/lm-studio/models", "org/c", "c.gguf", versions[0]),
    }
    assert {name: locate(name).fetch() for name in expected} == expected


def test_lm_studios_moved_folders_are_followed(home, versions, tmp_path):
    write(home / ".lmstudio-home-pointer", f"{tmp_path / 'moved'}\n".encode())
    write(tmp_path / "moved/settings.json", json.dumps({"downloadsFolder": str(tmp_path / "disk")}).encode())
    write(home / ".lmstudio/settings.json", b"{broken")
    path = add_to_lm_studio(tmp_path / "disk", "org/a", "a.gguf", versions[0])
    assert locate("org/a").fetch() == path
