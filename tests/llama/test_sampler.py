"""DRY, XTC and top-n-sigma draw what llama-server draws, with drafts and without."""

import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.config.sampling import Sampling
from tests.support.commands import run_cli
from tests.support.prompts import PROMPT, chat_of, saying
from tests.support.serving import CHAT, COMPLETIONS

REPEATS = PROMPT * 2
LOOSE = {"temperature": 3.0, "top_p": 1.0, "min_p": 0.0}
DRY = {"dry_multiplier": 4.0, "dry_allowed_length": 1}
XTC = {"xtc_probability": 0.5, "xtc_threshold": 0.02}
# Each case has some older settings, and then the ones that must change the answer.
CASES = {
    "greedy DRY": ({"temperature": 0}, DRY),
    "DRY's window": ({"temperature": 0} | DRY, {"dry_penalty_last_n": 4}),
    "DRY's breakers": (
        {"temperature": 0} | DRY,
        {"dry_sequence_breakers": list("abcdefghijklmnopqrstuvwxyz")},
    ),
    "XTC": ({}, XTC),
    "greedy XTC": ({"temperature": 0}, XTC),
    "top-n-sigma": (LOOSE, {"top_n_sigma": 0.7}),
    "all": (LOOSE | {"repeat_penalty": 1.1, "top_k": 9}, DRY | XTC | {"top_n_sigma": 1.5, "dry_base": 1.2}),
}
each_case = pytest.mark.parametrize(("base", "added"), CASES.values(), ids=CASES)


def answer(engine, settings):
    return engine.generate(REPEATS, max_tokens=60, seed=7, **settings)


@each_case
def test_a_sampler_changes_the_answer_and_drafts_do_not(speculating, plain, base, added):
    expected, drafted = answer(plain, base | added), answer(speculating, base | added)
    assert expected.tokens != answer(plain, base).tokens
    assert drafted.tokens == expected.tokens
    assert drafted.stats.draft_n > 0


@pytest.mark.slow
def test_ranking_on_a_device_changes_no_answer(on_workers, monkeypatch):
    ranking = on_workers(chain=3)
    ranked = [answer(ranking, base | added).tokens for base, added in CASES.values()]
    monkeypatch.setenv("EAGLE3_GGUF_HOST_LOGITS", "1")
    copying = on_workers(chain=3)
    assert [answer(copying, base | added).tokens for base, added in CASES.values()] == ranked


@pytest.mark.slow
def test_llama_server_draws_the_same_tokens(tiny, plain, llama_server):
    request = {"prompt": REPEATS, "n_predict": 60, "seed": 7, "return_tokens": True, "cache_prompt": False}
    with start_peer(llama_server, ["-m", tiny.target, "-c", 256, "-t", 1, "-np", 1]) as peer:
        for name, (base, added) in CASES.items():
            theirs = peer.post("/completion", request | base | added)["tokens"]
            assert answer(plain, base | added).tokens == theirs, name


def test_requests_set_the_samplers(server, plain):
    for base, added in CASES.values():
        _, reply = server.call(COMPLETIONS, {"prompt": REPEATS, "max_tokens": 60, "seed": 7} | base | added)
        assert reply["choices"][0]["text"] == answer(plain, base | added).text


@pytest.mark.slow
def test_flags_set_the_samplers(tiny, plain):
    flags = "--dry-multiplier 4 --dry-allowed-length 1 --xtc-probability 0.5 --top-nsigma 2 -s 7 -n 60 -t 1"
    breakers = ["--dry-sequence-breaker", "e", "--dry-sequence-breaker", "none"]
    done = run_cli("generate", "-m", tiny.target, "--no-draft", *flags.split(), *breakers, "Hi")
    settings = DRY | {"xtc_probability": 0.5, "top_n_sigma": 2, "dry_sequence_breakers": []}
    assert done.stdout == plain.generate("Hi", seed=7, max_tokens=60, **settings).text + "\n"


@pytest.mark.parametrize(
    "extreme",
    [
        {"dry_multiplier": 1000, "dry_base": 1000, "dry_penalty_last_n": 2**31 - 1},
        {"dry_multiplier": 1, "dry_base": 0, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["東京", ""]},
        {"xtc_probability": 1, "xtc_threshold": 0, "top_p": 1, "min_p": 0},
    ],
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_extreme_settings_keep_to_a_grammar(server, extreme, temperature):
    _, reply = server.call(CHAT, chat_of(grammar=saying("q" * 40), temperature=temperature, **extreme))
    assert reply["choices"][0]["message"]["content"] == "q" * 40


@pytest.mark.parametrize(
    "wrong",
    [
        {"top_n_sigma": float("nan")},
        {"xtc_probability": 1.5},
        {"dry_multiplier": -1},
        {"dry_base": 0.5},
        {"dry_penalty_last_n": -2},
        *({"dry_sequence_breakers": each} for each in ("ab", [1], ["\0"], ["\ud800"], ["é" * 21])),
        {"dry_sequence_breakers": list(map(str, range(65)))},
    ],
)
def test_a_bad_setting_is_refused_by_name(wrong):
    with pytest.raises(Eagle3Error, match=next(iter(wrong))):
        Sampling(**wrong)
