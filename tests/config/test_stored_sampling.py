"""--gguf-sampling applies a GGUF's sampling defaults, below whatever the user gives."""

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.cli.generate import generate
from tests.support.gguf_files import edit_gguf
from tests.support.prompts import PROMPT
from tests.support.serving import COMPLETIONS, start_server

STORED = {
    "temp": 2.5, "top_k": 7, "top_p": 0.9, "min_p": 0.01, "xtc_probability": 0.25, "xtc_threshold": 0.2,
    "penalty_repeat": 1.3, "penalty_last_n": 9, "mirostat": 0, "mirostat_tau": 4.0, "mirostat_eta": 0.3,
}  # fmt: skip
SETTINGS = """
    temperature top_k top_p min_p xtc_probability xtc_threshold repeat_penalty repeat_last_n mirostat
    mirostat_tau mirostat_eta
""".split()  # noqa: SIM905
# These two flags repeat the usual defaults, and must still win.
FLAGS = ["--top-k", 40, "--mirostat-ent", 5, "-t", 1, "-c", 256]
EXPECTED = dict(zip(SETTINGS, STORED.values(), strict=True)) | {"top_k": 40, "mirostat_tau": 5}


def storing(tiny, folder, values):
    fields = {f"general.sampling.{key}": value for key, value in values.items()}
    return edit_gguf(tiny.target, folder / "stored.gguf", fields)


def test_flags_and_requests_win_over_the_file(tiny, plain, tmp_path):
    target = storing(tiny, tmp_path, STORED | {"sequence": "top_k"})
    with start_server("-m", target, "--no-draft", "--gguf-sampling", *FLAGS) as server:
        defaults = server.call("/props")[1]["default_generation_settings"]["params"]
        assert {name: defaults[name] for name in SETTINGS} == EXPECTED
        usual = {"temperature": 0, "xtc_probability": 0, "repeat_penalty": 1, "max_tokens": 30}
        _, reply = server.call(COMPLETIONS, {"prompt": PROMPT} | usual)
        assert reply["choices"][0]["text"] == plain.generate(PROMPT, **usual).text
        assert "no effect here: sequence." in server.log.read_text()


@pytest.mark.slow
def test_llama_server_takes_the_same_defaults(tiny, llama_server, tmp_path):
    with start_peer(llama_server, ["-m", storing(tiny, tmp_path, STORED), *FLAGS]) as peer:
        used = peer.post("/completion", {"prompt": PROMPT, "n_predict": 1})["generation_settings"]
    assert {name: used[name] for name in SETTINGS} == pytest.approx(EXPECTED)


@pytest.mark.parametrize(("asked", "temperature"), [(False, 0.8), (True, 2.5)])
def test_generate_uses_them_only_when_asked(tiny, plain, tmp_path, capsys, asked, temperature):
    target, options = (
        storing(tiny, tmp_path, {"temp": 2.5, "top_k": 2}),
        {"seed": 1, "max_tokens": 30, "top_k": 9},
    )
    generate("Hi", model=target, no_draft=True, threads=1, gguf_sampling=asked, **options)
    assert capsys.readouterr().out == plain.generate("Hi", temperature=temperature, **options).text + "\n"


@pytest.mark.parametrize("value", [7.0, float("nan"), "high", [0.5]])
def test_a_bad_stored_value_is_refused_by_its_key(tiny, tmp_path, value):
    target = storing(tiny, tmp_path, {"top_p": value})
    with (
        Engine(target, no_draft=True, threads=1) as engine,
        pytest.raises(Eagle3Error, match=r"general\.sampling\.top_p"),
    ):
        engine.gguf_sampling()
