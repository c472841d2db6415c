"""`bench`, and stock llama-server on our files."""

import json
import sys

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.bench.contenders import GREEDY, TimedAnswer, run_contenders
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.bench.report import summarise
from eagle3_gguf.bench.run import run_benchmark
from eagle3_gguf.bench.tuning import tune
from eagle3_gguf.text.prompt_files import read_prompts
from support import assert_refused, edit_gguf, run_cli

CHATS = [
    [{"role": "user", "content": " It's 12.5°C in 東京 🦙\r\n\n<|im_end|> {{ x }}\t"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello!"},
        {"role": "user", "content": "Why?"},
    ],
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}],
]


def test_prompt_files_in_each_form(tmp_path):
    rows = [
        {"task": "a", "prompt": "one\u2028two"},
        {"category": "writing", "turns": ["first", "second"]},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "p.jsonl").write_bytes(text.encode("utf-8-sig"))
    cases = [(case.task, case.prompt) for case in read_prompts(tmp_path / "p.jsonl")]
    assert cases == [("a", "one\u2028two"), ("chat", "first"), ("prompts", rows[2]["messages"])]
    (tmp_path / "p.txt").write_bytes("One\r\n\r\nTwo\r\n".encode("utf-16"))
    assert [case.prompt for case in read_prompts(tmp_path / "p.txt")] == ["One", "Two"]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [("\n", "no prompts"), ('{"prompt": "a"}\n{"x": 1}', "Line 2"), ("{", "not valid JSON")],
)
def test_bad_prompt_files(tmp_path, text, phrase):
    (tmp_path / "p.jsonl").write_text(text)
    with pytest.raises(Eagle3Error, match=phrase):
        read_prompts(tmp_path / "p.jsonl")


def test_contenders_take_turns_and_ratios_come_from_totals(drafting):
    order = []

    def contender(name, seconds, accepted):
        return lambda prompt, limit: (
            order.append(name) or TimedAnswer([0] * 11, seconds, 2 * accepted, accepted)
        )

    contenders = {"plain": contender("p", 2, 0), "ours": contender("o", 1, 5), "peer": contender("s", 4, 4)}
    report = summarise(
        drafting, run_contenders(drafting, contenders, read_prompts(BUNDLED_PROMPTS)[1:4], 11), 11
    )
    assert "".join(order) == "pos" + "pos" + "osp" + "spo"  # the first turn warms up
    overall = report["overall"]
    assert (overall["speed_over_plain"], overall["speed_over_peer"], overall["accepted_over_peer"]) == (
        2,
        4,
        1.25,
    )
    assert (overall["ours"]["tokens_per_second"], overall["ours"]["acceptance_length"]) == (10, 2)
    assert {task: group["prompts"] for task, group in report["tasks"].items()} == {"chat": 2, "code": 1}


def test_tuning_finds_the_fastest_mix_and_never_runs_many_servers():
    running, most = [], []

    def start(flags, stack):
        running.append(flags)
        stack.callback(running.remove, flags)
        most.append(len(running))
        mixed = "ngram-cache" in flags and "draft-eagle3" in flags
        gains = ["ngram-cache" in flags, "0.8" in flags, ("on" if mixed else "off") in flags]
        return lambda prompt, limit: TimedAnswer([0] * 11, 10 - sum(gains) - 2 * mixed, 0, 0)

    flags = tune(start, [[number] for number in range(30)], 11, has_drafter=True)
    assert " ".join(flags) == (
        "-fa on --spec-type ngram-cache --spec-type draft-eagle3 --spec-draft-n-max 3 --spec-draft-p-min 0.8"
    )
    assert (max(most), running) == (4, [])
    assert tune(start, [[1]], 11, has_drafter=False) == ("-fa", "off", "--spec-type", "ngram-cache")


def test_every_setting_of_the_peer_runs_and_its_best_is_reported_and_drawn(tiny, llama_server, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"task": "$a_{ cost$", "prompt": "Hello"}')
    options = ["--prompts", tmp_path / "p.jsonl", "--plot", tmp_path / "my plot.svg", "--temp", 0.7, "--json"]
    done = run_cli(
        "bench", "-m", tiny.target, "-md", tiny.good, "--peer", llama_server, "-n", 24, "-t", 1, *options
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    overall = report["overall"]
    ratios = [overall[f"speed_over_{name}"] for name in ("peer_plain", "peer", "peer_tuned")]
    assert (
        overall["speed_over_peer_best"]
        == min(ratios)
        == overall[f"speed_over_{report['peer_best']['contender']}"]
    )
    assert overall["peer_plain"]["same_as_plain"] == 1  # one seed for all
    assert 0 < overall["ours"]["python_share"] < 1
    assert 0 < overall["plain"]["graph_reuse"] <= 1
    for peaks in (report["memory"]["ours"], report["memory"]["peer"]):
        assert 0 < peaks["drafter_bytes"] == peaks["drafting_bytes"] - peaks["plain_bytes"]
    for text in ("Speed by task", "Acceptance by depth", "$a_{ cost$", "on CPU"):
        assert text in (tmp_path / "my plot.svg").read_text()


def test_each_part_is_switched_off_in_turn(tiny):
    arguments, cases = (
        {"model": tiny.target, "draft": tiny.good, "threads": 1},
        read_prompts(BUNDLED_PROMPTS)[:2],
    )
    overall = run_benchmark(arguments, cases, 60, GREEDY, None, tune_peer=False, ablate=True)["overall"]
    names = [f"without_{part}" for part in ("kernels", "drafter", "tree", "lookup")]
    assert [overall[name]["same_as_plain"] for name in names] == [2] * 4
    drafts = [overall[name]["draft_n"] for name in ("ours", *names[1:])]
    assert len(set(drafts)) == 4
    assert min(drafts) > 0
    by_depth = overall["ours"]["acceptance_by_depth"]
    assert by_depth == sorted(by_depth, reverse=True)
    assert 0 < by_depth[0] <= 1


def test_the_table_has_a_row_for_each_task(tiny):
    done = run_cli("bench", "-m", tiny.target, "-md", tiny.good, "-n", 10, "-t", 1, "--ablate")
    table, _, notes = done.stdout.partition("\n\n")
    assert notes.count("Without the") == 4
    rows = [line.split()[0] for line in table.splitlines() if line.count("x ") == 1]
    assert rows == ["chat", "code", "maths", "questions", "summaries", "translation", "overall"]


def test_bad_peers_and_prompts(tiny):
    bench = ["bench", "-m", tiny.target, "-md", tiny.good]
    assert_refused(run_cli(*bench, "--peer", "absent-server"), "absent-server", "--peer")
    assert_refused(run_cli(*bench, "--peer", sys.executable), "did not start", "--peer")
    assert_refused(run_cli(*bench, "-c", 200), "Line", "Raise -c")
    assert_refused(run_cli(*bench, "--plot", "plot.docx"), "plot.docx", ".png")
    assert_refused(run_cli(*bench, "--plot", "absent/plot.png"), "absent/plot.png", "folder")


@pytest.mark.parametrize("drafter", ["good", "random"])
def test_llama_server_drafts_as_we_do_from_our_files(tiny, llama_server, drafter):
    models = ["-m", tiny.target, "-md", getattr(tiny, drafter)]
    done = run_cli("bench", *models, "--peer", llama_server, "--chain", 3, "-n", 24, "-t", 1, "--json")
    assert done.returncode == 0, done.stderr
    overall = json.loads(done.stdout)["overall"]
    assert overall["peer"]["same_as_plain"] >= overall["prompts"] - 1
    assert overall["peer"]["draft_n"] == pytest.approx(overall["ours"]["draft_n"], rel=0.03)
    assert overall["peer"]["draft_n_accepted"] == pytest.approx(
        overall["ours"]["draft_n_accepted"], rel=0.03, abs=1
    )


def servers_tokens(peer, messages):
    prompt = peer.post("/apply-template", {"messages": messages})["prompt"]
    return peer.post("/tokenize", {"content": prompt, "add_special": True, "parse_special": True})["tokens"]


def test_llama_server_runs_the_bundled_drafter_and_tokenises_as_we_do(smollm, llama_server):
    drafting = ["-md", smollm.draft_path, "--spec-type", "draft-eagle3"]
    with start_peer(llama_server, ["-m", smollm.model_path, "-c", 512, *drafting]) as peer:
        for messages in CHATS:
            assert smollm.tokenize(messages) == servers_tokens(peer, messages)
        messages = [{"role": "user", "content": "What is 12 plus 30? Show your steps."}]
        reply = peer.post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 40})
    assert reply["usage"]["prompt_tokens"] == len(smollm.tokenize(messages))
    assert reply["timings"]["draft_n_accepted"] >= 10


@pytest.mark.parametrize(
    "template",
    [
        "meta-llama-Llama-3.1-8B-Instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "Qwen-Qwen3-0.6B",
        "openai-gpt-oss-120b",
        "google-gemma-2-2b-it",
    ],
)
def test_published_templates_tokenise_as_in_llama_server(
    tiny, llama_server, llama_sources, tmp_path, template
):
    target = edit_gguf(tiny.target, tmp_path / "bos.gguf", {"tokenizer.ggml.add_bos_token": True})
    file = llama_sources / f"models/templates/{template}.jinja"
    with (
        Engine(target, chat_template_file=file) as engine,
        start_peer(llama_server, ["-m", target, "--chat-template-file", file]) as peer,
    ):
        # To continue an answer of gpt-oss, llama-server adds an empty turn of reasoning, and we don't.
        for messages in CHATS[:-1] if "gpt-oss" in template else CHATS:
            assert engine.tokenize(messages) == servers_tokens(peer, messages)
