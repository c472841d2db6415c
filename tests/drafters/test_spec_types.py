"""Our tables have every kind of drafter that the pinned llama.cpp has, and --spec-type follows them."""

import re

import pytest

from eagle3_convert.formats import DRAFTER_FORMATS
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.readers.sidecars import DRAFTER_MARKS
from eagle3_convert.writers import metadata
from eagle3_gguf import Eagle3Error
from eagle3_gguf.cli.options import EngineOptions
from eagle3_gguf.cli.serve_options import ServerEngineOptions
from eagle3_gguf.drafters.mtp.checks import MTP_ARCHITECTURES
from eagle3_gguf.drafters.registry import KINDS, kind_of_file
from eagle3_gguf.drafters.spec_types import SPEC_TYPES


def read(sources, name):
    return (sources / name).read_text(encoding="utf-8")


def architecture_names(sources):
    """Returns the GGUF name of each of llama.cpp's architectures, by its constant."""
    return dict(re.findall(r'\{ LLM_ARCH_(\w+), +"([^"]+)" +\}', read(sources, "src/llama-arch.cpp")))


def architectures_whose_graph_has(sources, text):
    classes = re.findall(
        r"case LLM_ARCH_(\w+):\s+return new (llama_model_\w+)\(", read(sources, "src/llama-model.cpp")
    )
    files = [code for path in sources.glob("src/models/*.cpp") if text in (code := read(sources, path))]
    names = architecture_names(sources)
    return {
        names[key] for key, name in classes if any(f"{name}::build_arch_graph(" in code for code in files)
    }


def test_every_spec_type(llama_sources):
    names = re.findall(
        r'\{"([\w-]+)", +COMMON_SPECULATIVE_TYPE_', read(llama_sources, "common/speculative.cpp")
    )
    assert sorted(names) == sorted(SPEC_TYPES)
    assert all(each.runs or each.is_lookup for name, each in SPEC_TYPES.items() if name != "none")


def test_every_sidecar(llama_sources):
    marks = re.findall(r'\{ "\w+", +"([^"]+)", +true,', read(llama_sources, "common/download.cpp"))
    assert set(marks) == set(DRAFTER_MARKS) == {each.mark for each in SPEC_TYPES.values()} - {None}


def test_every_architecture_that_needs_a_target_has_a_format_and_a_kind(llama_sources):
    architectures = architectures_whose_graph_has(llama_sources, "ctx_other")
    assert architectures == set(DRAFTER_FORMATS)
    for name in architectures:
        header = GgufHeader(name, {"general.architecture": metadata.text(name)}, {})
        assert kind_of_file(header) is not KINDS[-1]


def test_every_mtp_graph(llama_sources):
    # DeepSeek-V4.1's graph names that type only to refuse it.
    architectures = architectures_whose_graph_has(llama_sources, "LLM_GRAPH_TYPE_DECODER_MTP") - {
        "deepseek41"
    }
    assert architectures == set(MTP_ARCHITECTURES)


def test_every_architecture_that_its_converter_writes_for_a_drafter(llama_sources):
    written, words = set(), re.compile("Draft|Eagle|DFlash|DSpark|Assistant|Speculator|Medusa")
    for path in llama_sources.glob("conversion/*.py"):
        for block in re.split(r"\n\n\n(?=@|class )", read(llama_sources, path)):
            heading = re.search(
                r"^(@ModelBase\.register\([^)]*\)).*?^class \w+|^class \w+", block, re.M | re.S
            )
            if heading and words.search(heading[0]):
                written |= set(re.findall(r"model_arch = gguf\.MODEL_ARCH\.(\w+)", block))
    # One class converts both Llama and EAGLE-3.
    names = architecture_names(llama_sources)
    assert {names[key] for key in written} - {"llama"} == set(DRAFTER_FORMATS)


def serve_with(spec_type, draft_type, *, has_lookup=True, **flags):
    options = ServerEngineOptions(spec_type=spec_type) if spec_type else ServerEngineOptions()
    if not options.engine_arguments(EngineOptions(model=__file__, **flags))["no_draft"]:
        options.check_drafting(draft_type, has_lookup=has_lookup)


def test_a_type_that_is_followed_or_not_given_passes_quietly(caplog):
    for given, loaded in (
        (None, None),
        (None, "draft-mtp"),
        ("none", None),
        ("draft-dflash", "draft-lilicorr"),
    ):
        serve_with(given, loaded)
    serve_with("ngram-mod,draft-mtp", "draft-mtp")
    assert not caplog.text


@pytest.mark.parametrize(
    ("given", "loaded", "flags", "cause"),
    [
        ("draft-eagle3", None, {}, "there is no drafter"),
        ("draft-eagle3", "draft-simple", {}, "the drafter is draft-simple"),
        ("ngram-cache", "draft-mtp", {"has_lookup": False}, "the lookup is off"),
        ("draft-mtp", None, {"no_draft": True}, "drafting is off"),
    ],
)
def test_a_type_with_no_effect_gets_a_warning(caplog, given, loaded, flags, cause):
    serve_with(given, loaded, **flags)
    assert f"--spec-type {given} has no effect, because {cause}" in caplog.text


@pytest.mark.parametrize(
    ("given", "loaded"), [("draft-dspark", "draft-dflash"), ("draft-mtp", None), ("ngram-other", None)]
)
def test_other_types_are_refused(given, loaded):
    with pytest.raises(Eagle3Error, match="not supported"):
        serve_with(given, loaded)
