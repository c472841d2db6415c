"""`bench`, and stock llama-server on our files."""

import json
import sys

import pytest

from eagle3_gguf import Eagle3Error, Engine
from eagle3_gguf.bench.peer import start_peer
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS, read_prompts
from eagle3_gguf.bench.race import Answer, race
from eagle3_gguf.bench.report import summarise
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
        return lambda prompt, limit: order.append(name) or Answer([0] * 11, seconds, 2 * accepted, accepted)

    contenders = {"plain": contender("p", 2, 0), "ours": contender("o", 1, 5), "peer": contender("s", 4, 4)}
    report = summarise(drafting, race(drafting, contenders, read_prompts(BUNDLED_PROMPTS)[1:4], 11), 11)
    assert "".join(order) == "pos" + "pos" + "osp" + "spo"  # the first turn warms up
    overall = report["overall"]
    assert (overall["speed_over_plain"], overall["speed_over_peer"], overall["accepted_over_peer"]) == (
        2,
        4,
        1.25,
    )
    assert (overall["ours"]["tokens_per_second"], overall["ours"]["acceptance_length"]) == (10, 2)
    assert {task: group["prompts"] for task, group in report["tasks"].items()} == {"chat": 2, "code": 1}


def test_the_table_has_a_row_for_each_task(tiny):
    done = run_cli("bench", "-m", tiny.target, "-md", tiny.good, "-n", 10, "-t", 1)
    rows = [line.split()[0] for line in done.stdout.splitlines() if line.count("x ") == 1]
    assert rows == ["chat", "code", "maths", "questions", "summaries", "translation", "overall"]


def test_bad_peers_and_prompts(tiny):
    bench = ["bench", "-m", tiny.target, "-md", tiny.good]
    assert_refused(run_cli(*bench, "--peer", "absent-server"), "absent-server", "--peer")
    assert_refused(run_cli(*bench, "--peer", sys.executable), "did not start", "--peer")
    assert_refused(run_cli(*bench, "-c", 200), "Line", "Raise -c")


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
