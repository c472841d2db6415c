"""A recurrent target resumes from checkpoints at user turns, and keeps them within bounds."""

import pytest

from eagle3_gguf import Engine
from eagle3_gguf.api.openai.requests import ChatRequest
from eagle3_gguf.api.service import Defaults, Service
from eagle3_gguf.decoding import checkpoints
from eagle3_gguf.decoding.checkpoints import MAX_PER_SLOT, Checkpoints, Snapshot
from eagle3_gguf.decoding.sequence import common_prefix_length
from tests.support.architectures import make_target
from tests.support.crowds import assert_as_alone, finish, text_of
from tests.support.generation import greedy
from tests.support.prompts import chat_of

# Like Qwen's, this template keeps only the reasoning that follows the last user turn.
TEMPLATE = """
{%- set state = namespace(last=0) %}
{%- for each in messages %}{% if each.role == 'user' %}{% set state.last = loop.index %}{% endif %}
{%- endfor %}
{%- for each in messages %}[{{ each.role }}]
{%- if each.reasoning_content and loop.index > state.last %}<think>{{ each.reasoning_content }}</think>
{%- endif %}{{ each.content }}{% endfor %}[assistant]"""


def words(seed, length):
    return "".join(chr(97 + token % 26) for token in text_of(seed, length))


@pytest.fixture(scope="module", params=["qwen35", "mamba"])
def engines(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    path, template = make_target(request.param, tiny, folder), folder / "chat.jinja"
    template.write_text(TEMPLATE)
    with (
        Engine(path, "none", threads=1, ctx_size=2048, parallel=-1, chat_template_file=template) as engine,
        Engine(path, no_draft=True, threads=1, ctx_size=2048) as plain,
    ):
        yield engine, plain


def ask(engine, messages):
    request = ChatRequest(**chat_of(messages=messages, max_tokens=8))
    sequences = Service(engine.prompter, "tiny", Defaults()).chat(request).sequences
    finish(engine, sequences)
    return sequences[0]


def assert_reuses_nearly_all(later, earlier, plain):
    shared = common_prefix_length(earlier.tokens, later.tokens)
    assert shared - 16 <= later.tally.cached_tokens < shared < earlier.prompt_length - 30
    assert_as_alone([later], plain)


def test_two_questions_share_a_long_system_message(engines):
    engine, plain = engines
    system = {"role": "system", "content": words(0, 1200)}
    first, second = (ask(engine, [system, {"role": "user", "content": words(seed, 40)}]) for seed in (1, 2))
    assert_reuses_nearly_all(second, first, plain)


def test_a_user_turn_after_a_long_loop_whose_reasoning_is_dropped(engines):
    engine, plain = engines
    messages = [{"role": "system", "content": words(3, 100)}, {"role": "user", "content": words(4, 200)}]
    for step in range(MAX_PER_SLOT + 4):
        last = ask(engine, messages)
        messages.append({"role": "assistant", "content": "Look.", "reasoning_content": words(step, 30)})
        messages.append({"role": "system", "content": words(50 + step, 30)})
    assert_reuses_nearly_all(ask(engine, [*messages, {"role": "user", "content": "Thanks."}]), last, plain)


def test_raw_prompts_get_a_checkpoint_where_two_of_them_have_parted(engines):
    engine, plain = engines
    prompts = [text_of(7, 300) + text_of(seed, 60) for seed in (8, 9, 10)]
    results = [greedy(engine, prompt, max_tokens=8, cache_prompt=True) for prompt in prompts]
    assert [each.stats.cached_tokens for each in results] == [0, 0, 298]
    assert results[2].tokens == greedy(plain, prompts[2], max_tokens=8).tokens


def lengths(saved, slot):
    return sorted({each.length for limit in range(100) if (each := saved.latest(slot, limit))})


def test_pinned_checkpoints_outlast_others_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 1000)
    saved = Checkpoints()
    for length in range(1, 21):
        saved.add(0, Snapshot(length, bytes(100)), pinned=[2, 5])
    assert lengths(saved, 0) == [2, 5, *range(15, 21)]
    for length in range(1, 9):
        saved.add(1, Snapshot(length, bytes(100)))
        assert saved.size <= 1000
    assert (lengths(saved, 0), lengths(saved, 1)) == ([2, 5, 20], list(range(2, 9)))
    saved.add(2, Snapshot(1, bytes(5000)))
    assert [lengths(saved, slot) for slot in range(3)] == [[20], [8], [1]]
