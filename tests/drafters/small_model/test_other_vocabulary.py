"""A model with a vocabulary of its own drafts through an engine, and its KV cache holds what it should."""

import numpy as np
import pytest

from eagle3_gguf import Engine
from eagle3_gguf.bench.contenders import drafting_flags
from eagle3_gguf.drafters.small_model import drafter as drafter_module
from eagle3_gguf.drafters.small_model.byte_alignment import ByteAlignment
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from tests.support.crowds import assert_as_alone, crowd, finish, start, text_of
from tests.support.generation import decode_all, greedy
from tests.support.gguf_files import edit_gguf
from tests.support.tiny_models import VOCABULARY
from tests.support.vocabularies import with_other_vocabulary

ARCHITECTURES = ["qwen2", "gemma3", "qwen35", "mamba"]


@pytest.fixture(scope="module")
def others(small_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    return {name: with_other_vocabulary(path, folder / path.name) for name, path in small_models.items()}


@pytest.mark.parametrize("options", [{"chain": 3}, {"no_lookup": True, "draft_window": 64}], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_leaves_the_text_alone_and_in_a_crowd(tiny, others, plain, architecture, options):
    with Engine(tiny.target, others[architecture], ctx_size=400, threads=1, parallel=3, **options) as engine:
        result = greedy(engine, text_of(0, 200), max_tokens=100)
        sequences = crowd(engine, 1)
        assert drafting_flags(engine) == ()  # llama-server would refuse the pair.
    assert result.tokens == greedy(plain, text_of(0, 200), max_tokens=100).tokens
    assert 10 < result.stats.draft_n_accepted < result.stats.draft_n
    assert_as_alone(sequences, plain)


@pytest.mark.parametrize("architecture", ["qwen35", "mamba"])
def test_it_drafts_for_a_recurrent_target(small_models, others, architecture):
    results = []
    for options in ({"draft": others["qwen2"], "no_lookup": True}, {"no_draft": True}):
        with Engine(small_models[architecture], threads=1, **options) as engine:
            first = greedy(engine, text_of(0, 40), cache_prompt=True)
            results.append([first, greedy(engine, [*text_of(0, 40), *first.tokens, 9], cache_prompt=True)])
    for drafted, expected in zip(*results, strict=True):
        assert drafted.tokens == expected.tokens
        assert drafted.stats.draft_n_accepted > 3


@pytest.mark.parametrize("vocabulary", ["same", "other"])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen35"])
def test_each_nodes_guesses_are_those_of_its_text_decoded_afresh(
    tiny, small_models, others, monkeypatch, architecture, vocabulary
):
    path, nodes, decode = (
        (others if vocabulary == "other" else small_models)[architecture],
        [],
        drafter_module.decode_towards,
    )

    def record(context, wanted, **options):
        decode(context, wanted, **options)
        nodes.extend(node for each in wanted.values() for node in each if node.guesses)

    monkeypatch.setattr(drafter_module, "decode_towards", record)
    with Engine(tiny.target, path, ctx_size=400, threads=1, parallel=3, draft_window=96) as engine:
        crowd(engine, 2)
    assert len(nodes) > 200
    with LlamaModel(path, 0) as model:
        context = TargetContext(model, cells=256, lanes=1, batch_size=256, outputs=256, threads=1, taps=[])
        for node in nodes[::7]:
            context.truncate(0, 0)
            logits = decode_all(context, [each.token for each in node.since(node.ancestor(0))])[-1]
            weights = np.exp(logits - logits.max())
            for token, probability in node.guesses:
                assert probability == pytest.approx(weights[token] / weights.sum(), abs=0.005)


def test_an_accepted_draft_is_not_decoded_again(tiny, monkeypatch):
    rows, decode = [], drafter_module.SmallModelContext.decode_tokens
    monkeypatch.setattr(
        drafter_module.SmallModelContext,
        "decode_tokens",
        lambda self, batch: rows.append(len(batch)) or decode(self, batch),
    )
    with Engine(tiny.target, tiny.target, chain=4, threads=1) as engine:
        greedy(engine, text_of(0, 30), max_tokens=41)
    assert sum(rows) <= 30 + 41


def test_the_first_token_comes_before_the_drafter_reads_and_it_reads_only_a_window(tiny, others, monkeypatch):
    rows, decode = [], drafter_module.SmallModelContext.decode_tokens
    monkeypatch.setattr(
        drafter_module.SmallModelContext,
        "decode_tokens",
        lambda self, batch: rows.append(len(batch)) or decode(self, batch),
    )
    with Engine(tiny.target, others["qwen2"], chain=1, threads=1, draft_window=200) as engine:
        pieces = engine.stream(text_of(0, 1500), temperature=0, max_tokens=3)
        assert (len(next(pieces).tokens), rows) == (1, [])
        list(pieces)
    assert 100 <= sum(rows) < 120


def test_a_probe_gives_the_guesses_for_the_latest_tokens(tiny, others, plain):
    prompt = text_of(0, 40)
    text = prompt + greedy(plain, prompt).tokens
    with Engine(tiny.target, others["qwen2"], threads=1) as engine:
        drafter = engine._scheduler._decoder.drafter
        drafter.open(0, text[0])
        drafter.observe(0, text[1:], None)
        probed = drafter.rehearse(0, 20)
        assert drafter.lag(0) == 20
    assert len(probed) > 15
    assert sum(guesses[0][0] == token for guesses, token in probed) > 5


def test_only_the_last_few_tokens_keep_their_logits(tiny, others):
    with Engine(tiny.target, others["mamba"], threads=1, chain=2) as engine:
        greedy(engine, text_of(0, 20), max_tokens=150)
        end = engine._scheduler._decoder.drafter._slots[0].branches.end
    assert 0 < sum(node.logits is not None for node in end.since(end.ancestor(0))) <= 5


def test_the_drafter_reads_its_own_template_when_the_targets_is_replaced(tiny, others, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}[done]{% endfor %}[assistant]"
    )
    with Engine(tiny.target, others["qwen2"], threads=1, chain=1, chat_template_file=template) as engine:
        greedy(engine, "Hello", max_tokens=4)
        drafter = engine._scheduler._decoder.drafter
        text = b"".join(
            drafter.context.model.piece(each, special=True) for each in drafter._slots[0].transcript.tokens
        )
    assert text.startswith(b"<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")


def test_a_sentencepiece_vocabulary_without_bytes_does_not_abort_llama_cpp(
    tiny, small_models, plain, tmp_path
):
    tokens = ["<unk>", "<s>", "</s>", "\u2581", *"abcdefghij"]
    tokens += [f"word{number}" for number in range(VOCABULARY - len(tokens))]
    fields = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3] + [1] * (VOCABULARY - 3),
        "merges": None,
    }
    path = edit_gguf(
        small_models["qwen2"],
        tmp_path / "few.gguf",
        {f"tokenizer.ggml.{key}": each for key, each in fields.items()},
    )
    with Engine(tiny.target, path, threads=1, chain=2) as engine:
        assert greedy(engine, "Zürich\n\n").tokens == greedy(plain, "Zürich\n\n").tokens


def test_the_planner_runs_no_pass_for_a_text_that_the_drafter_declines(tiny, others, plain, monkeypatch):
    declined, asked, guess = text_of(0, 40), [], drafter_module.SmallModelDrafter._read
    monkeypatch.setattr(ByteAlignment, "is_foreign", lambda self, text: text[:40] == declined)
    monkeypatch.setattr(
        drafter_module.SmallModelDrafter,
        "_read",
        lambda self, state, text: asked.append(text[:40]) or guess(self, state, text),
    )
    with Engine(tiny.target, others["qwen2"], threads=1, parallel=2) as engine:
        sequences = [start(engine, prompt, 80) for prompt in (declined, text_of(1, 40))]
        finish(engine, sequences)
    assert set(map(tuple, asked)) == {tuple(text_of(1, 40))}
    assert_as_alone(sequences, plain)
