"""Text and guesses cross between the vocabularies of published models without loss."""

import random
from contextlib import ExitStack

import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType

from eagle3_convert.writers.metadata import text as text_entry
from eagle3_gguf.drafters.small_model import drafter as drafter_module
from eagle3_gguf.drafters.small_model.byte_alignment import ByteAlignment
from eagle3_gguf.drafters.small_model.vocabulary import Vocabulary
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.llama.target_context import TargetContext
from eagle3_gguf.text.prompter import Prompter
from tests.support.decoders import build_drafter
from tests.support.vocabularies import with_tokenizer

# Each has the name of llama.cpp's vocabulary, that of a chat template, and whether it adds a leading space.
TOKENIZERS = {
    "digits in threes": ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct", None),
    "single digits": ("starcoder", "ibm-granite-granite-3.3-2B-Instruct", None),
    "whole numbers": ("gpt-2", "Qwen-Qwen3-0.6B", None),
    "sentencepiece": ("phi-3", "microsoft-Phi-3.5-mini-instruct", True),
    "sentencepiece, no space": ("llama-spm", "google-gemma-2-2b-it", False),
}
NAMES = list(TOKENIZERS)
PAIRS = [*zip(NAMES, NAMES[1:] + NAMES[:1], strict=True), *zip(NAMES, NAMES[-2:] + NAMES[:-2], strict=True)]
PHRASES = (
    *(
        " the",
        " cat",
        " doesn't",
        " photosynthesis",
        " unbelievably",
        " Zantor",
        ",",
        ".",
        " (see",
        " above)",
    ),
    *(" 7", " 1234567", " 3.14", " naïve", "你好。世界", " 🙂", " Привет"),
    *(".\n\nThen", ":\n\n1. **Bold**", "\n    return x_value + 1", "\n\tif (a[0] >= 10) {"),
)


@pytest.fixture(scope="module")
def models(llama_sources, tmp_path_factory):
    folder, sources = tmp_path_factory.mktemp("tokenizers"), llama_sources / "models"
    with ExitStack() as stack:
        opened = {}
        for name, (vocabulary, template, adds_space) in TOKENIZERS.items():
            source = (sources / "templates" / f"{template}.jinja").read_text("utf-8")
            fields = {"tokenizer.chat_template": text_entry(source)}
            if adds_space is not None:
                fields["tokenizer.ggml.add_space_prefix"] = GGUFValue(adds_space, GGUFValueType.BOOL)
            path = with_tokenizer(
                sources / f"ggml-vocab-{vocabulary}.gguf", folder / f"{vocabulary}.gguf", fields
            )
            opened[name] = stack.enter_context(LlamaModel(path, 0))
        yield opened


@pytest.fixture(scope="module")
def vocabularies(models):
    return {name: Vocabulary(model) for name, model in models.items()}


@pytest.fixture(scope="module", params=PAIRS, ids=" for ".join)
def pair(request, models, vocabularies):
    """Gives the vocabularies of a drafter and of a target, and their alignment."""
    drafter, target = request.param
    return vocabularies[drafter], vocabularies[target], ByteAlignment(models[target], models[drafter])


def some_text(seed, phrases=80):
    return ("Once" + "".join(random.Random(seed).choices(PHRASES, k=phrases)) + " end").encode()


def without_bos(vocabulary, tokens):
    return tokens[vocabulary.model.adds_bos :]


@pytest.mark.parametrize("name", NAMES)
def test_any_bytes_are_split_into_tokens_that_spell_them(vocabularies, name):
    vocabulary, generator = vocabularies[name], random.Random(0)
    for seed in range(100):
        text = some_text(seed, 8)
        start, end = sorted(generator.choices(range(len(text)), k=2))
        assert vocabulary.spell(vocabulary.split_unfinished(text[start:end])) == text[start:end]
    assert vocabulary.spell(vocabulary.split_once(b"=" * 5000)) == b"=" * 5000


@pytest.mark.parametrize("seed", range(3))
def test_a_text_that_grows_and_is_cut_back_is_tokenized_as_if_whole(pair, monkeypatch, seed):
    drafter, target, alignment = pair
    generator, whole = random.Random(seed), target.split_once(some_text(seed))
    transcript, length, sizes, split = alignment.new_transcript(), 0, [], Vocabulary.split_once
    monkeypatch.setattr(
        Vocabulary, "split_once", lambda self, text: sizes.append(len(text)) or split(self, text)
    )
    while length < len(whole):
        unchanged = max(length - generator.choice([0] * 9 + [6]), 0)
        length, before = min(unchanged + generator.randint(1, 5), len(whole)), list(transcript.tokens)
        kept = transcript.update(whole[:length], unchanged)
        assert transcript.tokens[:kept] == before[:kept]
        assert drafter.spell(without_bos(drafter, transcript.tokens)) == target.spell(whole[:length])
    assert max(sizes) < 150 < len(some_text(seed)) / 4
    assert without_bos(drafter, transcript.tokens) == drafter.split_once(some_text(seed))


def knowing_drafter(drafter, target, alignment, known, monkeypatch):
    """Returns a drafter whose model is nearly sure of the `known` tokens, and lost once it has left them."""

    def decode(context, wanted, keep_logits):
        for node in (
            each for nodes in wanted.values() for last in nodes for each in last.since(last.ancestor(0))
        ):
            if node.guesses is None:
                path = [each.token for each in node.since(node.ancestor(0))]
                is_known = path == known[: len(path)] and len(path) < len(known)
                node.guesses = [(known[len(path)], 0.9) if is_known else (drafter.token_of[b"~"], 0.05)]
                node.logits = np.full(len(drafter.pieces), -12, np.float32)
                node.logits[node.guesses[0][0]] = 0

    monkeypatch.setattr(drafter_module, "decode_towards", decode)
    context = TargetContext(target.model, cells=64, lanes=1, batch_size=8, outputs=1, threads=1, taps=[])
    result = build_drafter(drafter.model, context, slots=1, positions=2048, drafts=4, window=1024, threads=1)
    result._alignment = alignment  # Its tables are ready.
    return result


def test_a_model_that_knows_the_text_gets_nearly_every_target_token_right(pair, monkeypatch):
    drafter, target, alignment = pair
    text = some_text(7, 120)
    known = [drafter.model.bos] * drafter.model.adds_bos + drafter.split_once(text)
    drafting, tokens = (
        knowing_drafter(drafter, target, alignment, known, monkeypatch),
        target.split_once(text),
    )
    drafting.open(0, tokens[0])
    length, right, wrong = 1, 0, 0
    while length < len(tokens) - 3:
        drafts = drafting.propose({0: 3})[0].tokens[1:]
        accepted = int(np.cumprod(np.equal(drafts, tokens[length : length + 3])).sum())
        drafting.observe(0, tokens[length : length + accepted + 1], None)
        length, right, wrong = length + accepted + 1, right + accepted, wrong + (accepted < 3)
    assert right / (right + wrong) > 0.9


@pytest.mark.parametrize(
    "system", [[], [{"role": "system", "content": "Be brief."}]], ids=["plain", "system"]
)
def test_the_small_model_reads_a_conversation_in_its_own_template(models, vocabularies, system):
    turns = [("user", "What is 2 + 2?"), ("assistant", "It is 4."), ("user", "And 3 + 3?")]
    messages = [*system, *[{"role": role, "content": content} for role, content in turns]]
    for target, drafter in [(NAMES[0], NAMES[1]), (NAMES[1], NAMES[0]), (NAMES[3], NAMES[2])]:
        transcript = ByteAlignment(models[target], models[drafter]).new_transcript()
        transcript.update(Prompter(models[target], 512).tokenize(messages), 0)
        own = Prompter(models[drafter], 512)
        expected = own.tokenize_rendered(own.template.render(messages, {"enable_thinking": False}))
        assert vocabularies[drafter].spell(transcript.tokens) == vocabularies[drafter].spell(expected)


def test_the_small_models_end_of_turn_is_the_targets(models, vocabularies, monkeypatch):
    drafter, target = vocabularies["sentencepiece"], vocabularies["digits in threes"]
    known = [drafter.model.bos, *drafter.split_once(b"Good night."), drafter.token_of[b"<|end|>"]]
    alignment = ByteAlignment(target.model, drafter.model)
    drafting, tokens = (
        knowing_drafter(drafter, target, alignment, known, monkeypatch),
        target.split_once(b"Good"),
    )
    drafting.open(0, *tokens)
    assert target.spell(drafting.propose({0: 3})[0].tokens) == b"Good night.<|eot_id|>"


def test_only_a_script_that_the_small_model_spells_out_is_foreign(models, vocabularies):
    alignment = ByteAlignment(models["digits in threes"], models["whole numbers"])
    chinese, english = "今天的天气很好。我们去公园散步吧。" * 4, " The naïve café took 1234567 orders." * 4
    for text, is_foreign in ((chinese, True), (english, False), (chinese + english, False)):
        assert alignment.is_foreign(vocabularies["digits in threes"].tokenize(text)) == is_foreign
