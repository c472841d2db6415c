"""Grammars and schemas agree with llama.cpp's own matcher and with a JSON Schema validator."""

import ctypes
import json

import jsonschema
import llama_cpp
import numpy as np
import pytest

from eagle3_gguf import Eagle3Error
from eagle3_gguf.text.grammars.gbnf import MAX_RULES, add_gbnf
from eagle3_gguf.text.grammars.matcher import Vocabulary
from eagle3_gguf.text.grammars.rules import Rules
from tests.support import tiny_models
from tests.support.prompts import PROMPT

GRAMMARS = [
    'root ::= ("a" | "ab") "bc"',  # A greedy lexer gets this grammar and the next wrong.
    'root ::= word "x" word\nword ::= [a-z]+',
    'root ::= "(" root ")" root | ',
    'root ::= [^a-y\\n\\]] [-+/] [a\\-c^] . "\\x41\\u00e9\\t\\"\\\\" [δ-ω]{2}',
    '# a comment\r\nroot ::= my-rule{2,4} ("#" "")? (\n  "c" | # another\n  "d"\n){1,}\r\n'
    'my-rule ::= "a"+? "b"{0,1}\r\n',
    'root ::= Start start\nStart ::= "A"\nstart ::= "%json" "/"*',
]
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 8},
            "age": {"type": "integer", "minimum": 3, "maximum": 120},
        },
        "required": ["name", "age"],
    },
    {"type": "array", "items": {"enum": ["a", 1, None, {"b": 2}]}, "minItems": 2, "maxItems": 5},
    {"type": "string", "maxLength": 3, "pattern": "^(?!never)"},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {
        "$defs": {
            "n": {
                "type": "object",
                "properties": {"next": {"oneOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}},
                "required": ["next"],
            }
        },
        "$ref": "#/$defs/n",
    },
    {
        "properties": {'"\n}': {"const": True}, "day": {"type": "string", "format": "date"}},
        "required": ['"\n}', "day"],
    },
]


def native_mask(sampler, size):
    records = (llama_cpp.llama_token_data * size)(*[(token, 0, 0) for token in range(size)])
    llama_cpp.llama_sampler_apply(
        sampler, ctypes.byref(llama_cpp.llama_token_data_array(records, size, -1, False))
    )
    return np.array([record.logit == 0 for record in records])


def assert_matches_llama_cpp(model, grammar, walks):
    rules, random = Rules(), np.random.default_rng(0)
    fresh = Vocabulary(model, {}).matcher(rules.grammar(add_gbnf(rules, grammar)))
    # llama.cpp also takes control tokens as their text, and the starts of characters that can't be ended.
    pieces = map(model.in_answer, range(model.vocabulary_size))
    compared = np.array(
        [piece is None or (piece.isascii() and piece not in (b"", b"\0")) for piece in pieces]
    )
    for _ in range(walks):
        ours, vocabulary = fresh.copy(), llama_cpp.llama_model_get_vocab(model.pointer)
        theirs = llama_cpp.llama_sampler_init_grammar(vocabulary, grammar.encode(), b"root")
        for _ in range(40):
            allowed, expected = ~ours.forbidden(), native_mask(theirs, model.vocabulary_size)
            assert np.array_equal(allowed[compared], expected[compared])
            token = int(random.choice(np.flatnonzero(allowed & expected)))
            assert ours.allows(token)
            if model.ends_answer(token):
                break
            ours.accept(token)
            llama_cpp.llama_sampler_accept(theirs, token)
        llama_cpp.llama_sampler_free(theirs)


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_gbnf_allows_the_tokens_that_llama_cpp_allows(plain, grammar):
    assert_matches_llama_cpp(plain.prompter.model, grammar, walks=10)


def test_the_grammars_that_llama_cpp_ships_allow_the_same_tokens(plain, llama_sources):
    paths = sorted((llama_sources / "grammars").glob("*.gbnf"))
    assert len(paths) > 5
    for path in paths:
        assert_matches_llama_cpp(plain.prompter.model, path.read_text(encoding="utf-8"), walks=3)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_random_model_writes_valid_json_and_drafts_change_nothing(planned, plain, schema):
    for seed in range(4):
        options = {
            "response_format": {"type": "json_object", "schema": schema},
            "seed": seed,
            "temperature": 1.5,
        }
        drafted, expected = (
            engine.create_chat_completion([{"role": "user", "content": "Hi"}], **options)["choices"][0]
            for engine in (planned, plain)
        )
        assert drafted == expected
        assert drafted["finish_reason"] == "stop"
        value = json.loads(drafted["message"]["content"])
        jsonschema.validate(value, schema)
        assert "properties" not in schema or value.keys() == schema["properties"].keys()


def test_a_constrained_draw_keeps_the_models_odds(planned):
    options = {"max_tokens": 1, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    (top,) = planned.create_completion(PROMPT, logprobs=20, **options)["choices"][0]["logprobs"][
        "top_logprobs"
    ]
    texts = [text for text in top if len(text) == 1 and text.isalnum() and text.isascii()][:2]
    grammar, odds = f"root ::= [{''.join(texts)}]", np.exp([top[text] for text in texts])
    drawn = [
        planned.create_completion(PROMPT, grammar=grammar, seed=seed, **options)["choices"][0]["text"]
        for seed in range(400)
    ]
    assert set(drawn) == set(texts)
    assert drawn.count(texts[0]) / 400 == pytest.approx(odds[0] / odds.sum(), abs=0.07)


@pytest.mark.parametrize(
    ("grammar", "phrase"),
    [
        ('"yes"', "does not start with a rule"),
        ('start ::= "a"', "no rule named root"),
        ("root ::= other", "no rule named other"),
        ('root ::= ("a"', r"lacks a \)"),
        ('root ::= "a', 'stray "'),
        ("root ::= *", r"stray \*"),
        ('root ::= "\\q"', "unknown escape"),
        ('root ::= "\\ud800"', "unknown escape"),
        ("root ::= <[5]>", "names a token"),
        ("root ::= [z-a]", "can't be used"),
        ('root ::= "a"{3,2}', "can't be used"),
        ("root ::= root", "no token fits"),
        ("root ::= " + "(" * 999, "nests over"),
        ('root ::= "a"' + "+" * 9999, "over the limit"),
        ("root ::= " + '"a" ' * 99999, "over the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_grammar_is_explained(plain, grammar, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        plain.create_completion("Hi", grammar=grammar)


@pytest.mark.parametrize(
    ("schema", "phrase"),
    [
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"items": {"$ref": "file:///schema.json"}}, "nothing is fetched"),
        ({"$ref": "#/$defs/absent"}, "can't be used"),
        ({"type": "colour"}, "can't be used"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "can't be used"),
        ({"description": "x" * 200_000}, "over the limit"),
        ({"properties": {str(index): {} for index in range(401)}}, "over the limit"),
    ],
    ids=range(7),
)
def test_a_bad_schema_is_explained(plain, schema, phrase):
    with pytest.raises(Eagle3Error, match=phrase):
        plain.create_chat_completion(
            [{"role": "user", "content": "Hi"}], response_format={"type": "json_object", "schema": schema}
        )


def test_grammars_that_explode_elsewhere_are_answered(plain):
    chain = "".join(f"r{index} ::= r{index + 1} | r{index + 1}\n" for index in range(MAX_RULES - 2))
    for grammar in (
        f'root ::= r0\n{chain}r{MAX_RULES - 2} ::= "x"',
        'root ::= "x" root "y" | "x" root "z" | ""',
    ):
        reply = plain.create_completion(
            "Hi", grammar=grammar, max_tokens=50, logit_bias={plain.tokenize("x", raw=True)[0]: 100}
        )
        assert set(reply["choices"][0]["text"]) == {"x"}


def test_a_long_chain_of_references_does_not_overflow_the_stack(plain):
    links = {str(index): {"anyOf": [{"$ref": f"#/$defs/{index + 1}"}, {"const": 1}]} for index in range(2000)}
    wanted = {"type": "json_object", "schema": {"$ref": "#/$defs/0", "$defs": links | {"2000": {"const": 1}}}}
    with pytest.raises(Eagle3Error, match="simplify it"):
        plain.create_chat_completion([{"role": "user", "content": "Hi"}], response_format=wanted)


def test_a_grammar_and_a_bias_that_leave_nothing_are_explained(planned):
    with pytest.raises(Eagle3Error, match="No token can come next"):
        planned.create_completion(
            "Hi", grammar='root ::= "a"', logit_bias={tiny_models.EOS: float("-inf"), 0: float("-inf")}
        )
    assert planned.create_completion("Hi", grammar='root ::= "a"')["choices"][0]["text"] == "a"
