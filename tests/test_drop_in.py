"""`Llama` takes llama-cpp-python's calls and gives its results, or refuses by name."""

import gc
import inspect
import json
import pickle
import sys
import weakref
from contextlib import closing
from itertools import islice

import llama_cpp
import pytest
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import eagle3_gguf
from eagle3_gguf import Eagle3Error, Llama
from tests.api.test_llama_cpp_python import ASCII, MESSAGES, steady
from tests.models.conftest import hub  # noqa: F401
from tests.support.commands import run_cli
from tests.support.gguf_files import edit_gguf
from tests.support.scripted_answers import script_answers

GREEDY = {"temperature": 0, "max_tokens": 10, "logit_bias": ASCII}
PET = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "legs": {"type": "integer"}},
    "required": ["name", "legs"],
}


@pytest.fixture(scope="module")
def ours(tiny):
    with Llama(str(tiny.target), n_threads=1, n_ctx=2000, draft_model=tiny.good) as llama:
        yield llama


@pytest.fixture(scope="module")
def theirs(tiny):
    with closing(
        llama_cpp.Llama(str(tiny.target), n_threads=1, n_threads_batch=1, n_ctx=2000, verbose=False)
    ) as llama:
        yield llama


@pytest.mark.parametrize("name", ["__init__", "tokenize", "detokenize", "generate", "from_pretrained"])
def test_arguments_have_the_same_names_order_and_defaults(name):
    mine, other = (inspect.signature(getattr(kind, name)).parameters for kind in (Llama, llama_cpp.Llama))
    assert [(key, each.kind) for key, each in mine.items()] == [
        (key, each.kind) for key, each in other.items()
    ]
    optional = [key for key, each in other.items() if each.default is not each.empty]
    assert [mine[key].default for key in optional] == [other[key].default for key in optional]


def test_every_public_member_is_there_or_is_refused_by_name(ours, theirs):
    missing = [name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)]
    assert "embed" in missing
    for name in missing:
        with pytest.raises(Eagle3Error, match=f"Llama.{name} is not supported"):
            getattr(ours, name)
    assert eagle3_gguf.LlamaGrammar is llama_cpp.LlamaGrammar


def test_the_facts_about_a_model_are_the_same(ours, theirs):
    for name in ("n_ctx", "n_embd", "n_vocab", "token_bos", "token_eos", "token_nl"):
        assert getattr(ours, name)() == getattr(theirs, name)(), name
    for name in ("metadata", "model_path", "chat_format", "n_batch", "n_threads", "n_threads_batch", "cache"):
        assert getattr(ours, name) == getattr(theirs, name), name


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("add_bos", [False, True])
def test_tokens_are_the_same(tiny, tmp_path, add_bos, special):
    path = str(edit_gguf(tiny.target, tmp_path / "bos.gguf", {"tokenizer.ggml.add_bos_token": True}))
    text = " the café<|im_end|>".encode()
    with Llama(path, n_threads=1) as ours, closing(llama_cpp.Llama(path, verbose=False)) as theirs:
        tokens = ours.tokenize(text, add_bos, special)
        assert tokens == theirs.tokenize(text, add_bos, special)
        for part in (tokens, tokens[:-1], tokens[:6], []):
            assert ours.detokenize(part, special=special) == theirs.detokenize(part, special=special)
        assert ours.tokenizer().encode("a<|im_end|>") == theirs.tokenizer().encode("a<|im_end|>")
        assert ours.tokenizer().decode(tokens) == theirs.tokenizer().decode(tokens)


def test_a_completion_is_the_same_and_is_drafted(ours, theirs, tiny):
    options = GREEDY | {"stop": ["Q:", "\n"], "echo": True}
    assert steady(ours("Q: Which moons? A: ", **options)) == steady(theirs("Q: Which moons? A: ", **options))
    assert ours.engine.draft_path == tiny.good


def test_a_negative_temperature_draws_from_the_whole_distribution(ours):
    def text(**options):
        return ours("Hi", max_tokens=20, seed=3, logit_bias=ASCII, **options)["choices"][0]["text"]

    assert text(temperature=-1, top_k=1) == text(temperature=1, top_k=0, top_p=1, min_p=0)
    assert text(temperature=-1, top_k=1) != text(temperature=1, top_k=1)


@pytest.mark.parametrize("name", ["llama-2", "llama-3", "chatml", "chatml-function-calling", "gemma"])
def test_a_chat_in_a_named_format_is_the_same(ours, theirs, monkeypatch, name):
    for each in (ours, theirs):
        monkeypatch.setattr(each, "chat_format", name)
    options = {
        "temperature": 0,
        "max_tokens": 10,
        "grammar": llama_cpp.LlamaGrammar.from_string("root ::= [A-Z]+"),
    }
    mine, other = (each.create_chat_completion(MESSAGES, **options) for each in (ours, theirs))
    assert steady(mine) == steady(other)
    chunks = list(ours.create_chat_completion_openai_v1(MESSAGES, stream=True, **options))
    assert (
        "".join(each.choices[0].delta.content or "" for each in chunks)
        == other["choices"][0]["message"]["content"]
    )


def test_a_ggufs_templates_and_a_custom_handler_write_the_prompt(tiny, tmp_path, monkeypatch):
    templates = {f"tokenizer.chat_template{key}": key + "{{ messages[-1].content }}" for key in ("", ".rag")}
    path, prompts = (
        edit_gguf(tiny.target, tmp_path / "t.gguf", templates),
        script_answers(monkeypatch, *"abc"),
    )
    with Llama(path, n_threads=1) as llama:
        assert llama.create_chat_completion_openai_v1(MESSAGES).choices[0].message.content == "a"
        llama.chat_format = "chat_template.rag"
        llama.create_chat_completion(MESSAGES)
        llama.chat_format = "chat_template.absent"
        with pytest.raises(ValueError, match=r"no tokenizer\.chat_template\.absent"):
            llama.create_chat_completion(MESSAGES)
        llama.chat_handler = Jinja2ChatFormatter("mine", "", "").to_chat_handler()
        llama.create_chat_completion(MESSAGES)
    assert prompts == ["Be brief.\nHi", ".ragHi", "mine"]


@pytest.mark.parametrize("name", ["chatml", "chatml-function-calling", "chat_template.default"])
def test_json_and_a_named_tool_follow_their_schema(ours, monkeypatch, name):
    monkeypatch.setattr(ours, "chat_format", name)
    pet = '{"name": "Rex", "legs": 4}'
    is_ours = name == "chat_template.default"
    call = f'<tool_call>\n{{"name": "Pet", "arguments": {pet}}}\n</tool_call>' if is_ours else pet
    script_answers(monkeypatch, pet, pet, call, "No JSON here")
    for wanted in ({"type": "json_object"}, {"type": "json_object", "schema": PET}):
        (choice,) = ours.create_chat_completion(MESSAGES, response_format=wanted, temperature=0.7)["choices"]
        assert json.loads(choice["message"]["content"]) == json.loads(pet)
    tool = {"type": "function", "function": {"name": "Pet", "parameters": PET}}
    (choice,) = ours.create_chat_completion(
        MESSAGES, tools=[tool], tool_choice={"type": "function", "function": {"name": "Pet"}}
    )["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == json.loads(pet)
    forced = ours.create_chat_completion(MESSAGES, response_format={"type": "json_object"}, max_tokens=3)
    assert forced["choices"][0]["message"]["content"].lstrip().startswith("{")


def test_generate_yields_the_same_tokens(ours, theirs):
    prompt, halt = (
        ours.tokenize(b"Hello"),
        llama_cpp.StoppingCriteriaList([lambda tokens, _: len(tokens) > 9]),
    )
    assert list(islice(ours.generate(prompt, temp=0), 12)) == list(
        islice(theirs.generate(prompt, temp=0), 12)
    )
    halted = list(ours.generate(prompt, temp=0, stopping_criteria=halt))
    assert halted == list(islice(ours.generate(prompt, temp=0), 10 - len(prompt)))
    with pytest.raises(ValueError, match="reset=False"):
        next(ours.generate(prompt, reset=False))


def test_a_seed_fixes_a_series_of_different_answers(ours, tiny):
    def series(llama, **first):
        return [llama("Hi", temperature=2, **options)["choices"][0]["text"] for options in (first, {}, {})]

    ours.set_seed(7)
    texts = series(ours)
    assert len(set(texts)) == 3
    with Llama(tiny.target, seed=7, n_threads=1) as fresh, pickle.loads(pickle.dumps(fresh)) as copy:
        assert series(fresh) == series(copy) == texts
    assert series(ours, seed=0) == series(ours, seed=0) != texts


def test_reset_makes_the_next_call_prefill_all_its_prompt(ours, monkeypatch):
    sequences, start = [], ours.prompter.start
    monkeypatch.setattr(
        ours.prompter, "start", lambda *a, **k: sequences.append(start(*a, **k)) or sequences[-1]
    )
    for resets in (True, False, True, False):
        if resets:
            ours.reset()
        ours("Once upon a time", max_tokens=2)
    assert [each.tally.cached_tokens > 0 for each in sequences] == [False, True, False, True]


def test_arguments_reach_the_engine_or_are_named_as_unused(tiny, caplog):
    arguments = {"n_ctx": 0, "n_batch": 8, "n_threads": 1, "type_k": 8, "flash_attn": True, "no_tree": True}
    unused = {"use_mlock": True, "f16_kv": True}
    lookup = LlamaPromptLookupDecoding(num_pred_tokens=2)
    with Llama(tiny.target, draft_model=lookup, stock_kernels=True, **arguments, **unused) as llama:
        engine = llama.engine
        assert (llama.n_ctx(), engine.lookup, engine.kernels, engine.n_gpu_layers) == (2048, True, "stock", 0)
        assert (engine.device_flags.cache_types, engine.device_flags.flash_attention) == (
            ("q8_0", "f16"),
            True,
        )
        assert llama("Hello there, you", max_tokens=3)["usage"]["completion_tokens"] == 3
    assert "no effect here: use_mlock, f16_kv." in caplog.text


def test_the_penalties_count_the_last_n_tokens_size(tiny, ours):
    options = GREEDY | {"max_tokens": 60, "repeat_penalty": 5.0}
    with Llama(tiny.target, n_threads=1, last_n_tokens_size=0) as llama:
        texts = [each("Hi", **options)["choices"][0]["text"] for each in (llama, ours)]
    assert texts[1] != texts[0] == ours("Hi", **options | {"repeat_penalty": 1.0})["choices"][0]["text"]


def test_del_frees_the_model_without_the_garbage_collector(tiny):
    gc.disable()
    try:
        llama = Llama(tiny.target, n_threads=1, draft_model=tiny.good)
        llama("Hi", max_tokens=2)
        model = weakref.ref(llama.prompter.model)
        del llama
        assert model() is None
    finally:
        gc.enable()


class VisionHandler:
    clip_model_path = "mmproj.gguf"


@pytest.mark.parametrize(
    "argument",
    [
        {"embedding": True},
        {"lora_path": "a.gguf"},
        {"rope_freq_base": 1e6},
        {"kv_overrides": {"a": 1}},
        {"vocab_only": True},
        {"tokenizer": object()},
        {"split_mode": 2},
        {"type_v": 999},
        {"n_ctx": -1},
        {"n_batch": "8"},
        {"seed": 1.5},
        {"draft_model": lambda tokens: tokens},
        {"chat_format": "chat-ml"},
        {"chat_format": "functionary-v2"},
        {"chat_handler": VisionHandler()},
        {"ctx_size": 256, "n_ctx": 1024},
    ],
    ids=lambda argument: "-".join(argument),
)
def test_an_argument_is_refused_by_name_before_the_model_is_looked_for(argument):
    with pytest.raises(ValueError, match=next(iter(argument))) as caught:
        Llama("absent.gguf", **argument)
    assert isinstance(caught.value, Eagle3Error)


def test_other_mistakes_say_what_is_wrong(ours):
    with pytest.raises(ValueError, match=r"absent\.gguf"):
        Llama("./absent.gguf")
    with pytest.raises(ValueError, match="Give bytes"):
        ours.tokenize("Hi")
    with pytest.raises(ValueError, match="byte 1"):
        ours.tokenize(b"a\xff")
    with pytest.raises(Eagle3Error, match="Token ids"):
        ours.detokenize([10**6])
    with pytest.raises(Eagle3Error, match="Images"):
        ours.create_chat_completion([{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}])


FROM_PRETRAINED = """
import sys
from eagle3_gguf import Llama
for arguments in (
    {"filename": "*Q8_0.gguf"},
    {"filename": "big/*", "additional_files": ["*.md"], "local_dir": sys.argv[1]},
    {},
    {"filename": "*.gguf"},
    {"filename": "*Q2*"},
):
    try:
        llama = Llama.from_pretrained(repo_id="org/tiny-GGUF", verbose=False, n_threads=1, **arguments)
        print(llama.engine.model_path, llama("Hi", max_tokens=2)["usage"]["completion_tokens"])
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
def test_from_pretrained_downloads_the_file_that_matches(hub, tiny, tmp_path):  # noqa: F811
    edit_gguf(tiny.target, tmp_path / "tiny-F32.gguf", split_max_tensors=40)
    parts = {f"big/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    hub.repos["org/tiny-GGUF"] = {"tiny-Q8_0.gguf": tiny.target.read_bytes(), "README.md": b"Hi", **parts}
    done = run_cli(tmp_path / "here", command=[sys.executable, "-c", FROM_PRETRAINED], env=hub.env)
    assert done.returncode == 0, done.stderr
    by_pattern, split, by_default, several, none = done.stdout.splitlines()
    assert by_pattern == by_default
    assert by_pattern.endswith("tiny-Q8_0.gguf 2")
    assert split == f"{tmp_path / 'here' / 'big' / 'tiny-F32-00001-of-00002.gguf'} 2"
    assert (tmp_path / "here" / "README.md").exists()
    assert several.startswith("2 files of org/tiny-GGUF match")
    assert none.startswith("No files")
    assert "tiny-Q8_0.gguf" in none
