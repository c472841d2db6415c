"""Addresses, files and revisions give the right model from the hub, and from the cache when offline."""

import os

import pytest

from eagle3_convert import Eagle3Error
from eagle3_convert.readers.sources import locate
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.known import KnownTarget
from tests.support import tiny_models
from tests.support.gguf_files import edit_gguf
from tests.support.hub import commit_of


def gguf_of(name):
    return ModelSources.locate(name, None, no_draft=True).target_file()


def test_what_people_paste(here, versions):
    here.repos["org/t-GGUF"]["large/t-F16.gguf"] = versions[2]
    for name, version in {
        "hf.co/org/t-GGUF": 0,
        "hf.co/org/t-GGUF:q8_0": 1,
        "https://huggingface.co/org/t-GGUF": 0,
        "https://huggingface.co/org/t-GGUF/resolve/main/t-Q8_0.gguf?download=true": 1,
        "https://huggingface.co/org/t-GGUF/tree/main/large": 2,
        "org/t-GGUF/large/t-F16.gguf": 2,
    }.items():
        assert gguf_of(name).read_bytes() == versions[version], name
    address = "https://huggingface.co/org/target/blob/main/model.safetensors"
    assert gguf_of(address) == gguf_of("org/target")
    assert locate(address).argument == "org/target"
    assert KnownTarget("org/target", 64, 8).is_named_by(locate("hf.co/org/target@main"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/t-GGUF/t-Q2_K.gguf", "no file t-Q2_K.gguf. Choose one of: t-Q4_K_M.gguf, t-Q8_0.gguf"),
        ("org/target/t.gguf", "holds no GGUF"),
        ("org/t-GGUF@v9", "no branch, tag or commit named v9"),
        ("hf.co/org/absent", "^org/absent is neither"),
        ("http://localhost:PORT/m.gguf", "Only the address of a model on Hugging Face"),
    ],
)
def test_a_name_that_leads_nowhere(here, name, message):
    with pytest.raises(Eagle3Error, match=message):
        locate(name.replace("PORT", str(here.server_port)))


def test_a_local_path_wins_and_a_mistyped_one_is_not_sent_to_the_hub(here, versions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("org/t-GGUF")
    (tmp_path / "org/t-GGUF/t-Q8_0.gguf").write_bytes(versions[2])
    assert gguf_of("org/t-GGUF/t-Q8_0.gguf").read_bytes() == versions[2]
    with pytest.raises(Eagle3Error, match="Cannot find the model"):
        locate("org/t-GGUF/t-Q4_K_M.gguf")
    assert not here.asked


def test_any_part_of_a_split_gguf_gives_all_even_after_a_broken_download(here, tiny, tmp_path):
    (tmp_path / "parts").mkdir()
    edit_gguf(tiny.target, tmp_path / "parts" / "t.gguf", split_max_tensors=40)
    here.publish("org/split", tmp_path / "parts")
    first, *_, last = sorted(here.repos["org/split"])
    locate("org/split").repository.download(first)
    assert gguf_of(f"org/split/{last}").name == first
    assert here.sent.keys() == here.repos["org/split"].keys()


def test_a_revision_is_that_revision_online_and_offline(here, versions):
    old = here.branches["org/t-GGUF", "v1"] = {"t-Q8_0.gguf": versions[2]}
    names = {"org/t-GGUF:Q8_0": 1, "org/t-GGUF@v1": 2, f"org/t-GGUF/t-Q8_0.gguf@{commit_of(old)[:8]}": 2}
    for _ in ("online", "offline"):
        for name, version in names.items():
            assert gguf_of(name).read_bytes() == versions[version], name
        here.go_offline()
    with pytest.raises(Eagle3Error, match="Cannot download org/t-GGUF@v2"):
        locate("org/t-GGUF@v2")


def test_offline_a_quantisation_and_a_drafter_serve_from_older_commits(here, tiny, versions):
    files = here.repos["org/t-GGUF"]
    files["eagle3-t-Q8_0.gguf"] = tiny.good.read_bytes()
    for name in ("t-Q4_K_M.gguf", "eagle3-t-Q8_0.gguf", "t-Q8_0.gguf"):
        files["README.md"] = name.encode()
        locate(f"org/t-GGUF/{name}").fetch()
    here.go_offline()
    assert gguf_of("org/t-GGUF:Q4_K_M").read_bytes() == gguf_of("org/t-GGUF").read_bytes() == versions[0]
    assert gguf_of("org/t-GGUF:Q8_0").read_bytes() == versions[1]
    drafter = ModelSources.locate("org/t-GGUF", None, no_draft=False).drafter_file()
    assert drafter.read_bytes() == tiny.good.read_bytes()
    with pytest.raises(Eagle3Error, match="HF_HUB_OFFLINE"):
        locate("org/t-GGUF:Q2_K")


def test_a_new_commit_downloads_a_gguf_only_if_it_changed(here, versions):
    gguf_of("org/t-GGUF")
    here.sent.clear()
    here.repos["org/t-GGUF"]["README.md"] = b"News."
    assert locate("org/t-GGUF").bytes_to_download() == 0
    assert gguf_of("org/t-GGUF").read_bytes() == versions[0]
    assert not here.sent
    here.repos["org/t-GGUF"]["t-Q4_K_M.gguf"] = versions[2]
    assert gguf_of("org/t-GGUF").read_bytes() == versions[2]


def test_offline_a_conversion_serves_from_an_older_commit_or_without_its_checkpoint(here, tmp_path):
    older = gguf_of("org/target:F16")
    here.publish("org/target", tiny_models.target(seed=5).save(tmp_path / "retrained"))
    newer = gguf_of("org/target")
    here.go_offline()
    assert (gguf_of("org/target:F16"), gguf_of("org/target")) == (older, newer)
    here.env["HF_HUB_CACHE"].rename(tmp_path / "gone")
    assert (gguf_of("hf.co/org/target:f16"), gguf_of("org/target")) == (older, newer)
    for name in ("org/target:F32", "org/target@v1"):
        with pytest.raises(Eagle3Error, match="Cannot download"):
            gguf_of(name)


def test_offline_a_checkpoint_with_all_its_shards_wins_over_a_later_one_without(here):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    commits = []
    for wanted in (shards, shards[:1]):
        here.repos["org/sharded"] = {"config.json": b"{}"} | dict.fromkeys(shards, repr(wanted).encode())
        commits.append(commit_of(here.repos["org/sharded"]))
        for name in ("config.json", *wanted):
            locate("org/sharded").fetch(name)
    here.go_offline()
    assert locate("org/sharded").place.commit == commits[0]
