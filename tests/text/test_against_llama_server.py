"""Chats are tokenised as llama-server tokenises them."""

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.bench.peer import start_peer
from tests.support.gguf_files import edit_gguf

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
