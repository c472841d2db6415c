"""Reads what a drafter needs to know about its target, without the target's weights."""

from dataclasses import dataclass

from gguf import TokenType

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader, Metadata
from eagle3_convert.readers.sources import Gguf, Source
from eagle3_convert.targets.families import family_of, text_config
from eagle3_convert.targets.tokenizer import read_tokenizer

# In the pinned llama.cpp, these graphs expose their layers' inputs. Others need the evaluation callback.
TAPPED_ARCHITECTURES = frozenset(
    """
    bailingmoe3 clover_moe deepseek4 deepseek41 flint gemma4 gpt-oss granite granitehybrid granitemoe
    granite_swa graniteswitch hunyuan-dense hunyuan_vl k2-horizon lfm2 lfm2moe lfm3 llama maion-coder mimo2
    minicpm minimax-01 minimax-m2 minimax-m3 mistral-large4 muse-glimmer muse-spark nanbeige nemotron_h
    nemotron_h_moe qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen4exp ricursive sensenova_u1 zaya1
    """.split()  # noqa: SIM905
)
_ORDINARY_TOKENS = (TokenType.NORMAL, TokenType.BYTE)
# A checkpoint doesn't name its GGUF architecture. These are the ones that matter to llama-server.
_ARCHITECTURE_OF_MODEL_TYPE = {
    "gpt_oss": "gpt-oss",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "deepseek_v2": "deepseek2",
    "deepseek_v4": "deepseek4",
    **{name: name for name in ("qwen2", "gemma2", "gemma3", "phi3", "smollm3", "llama4")},
}


def no_taps_error(name: str, architecture: str) -> Eagle3Error:
    return Eagle3Error(
        f"{name} has the architecture {architecture!r}, whose graph in the pinned llama.cpp has no taps "
        "(layer inputs) where this drafter needs them. Run it without a drafter."
    )


def architecture_of(target: Source) -> str:
    """Returns the target's GGUF architecture, or an empty string if it is not known."""
    if isinstance(target, Gguf):
        return target.header.architecture
    family, model_type = family_of(target.config), str(text_config(target.config).get("model_type"))
    return _ARCHITECTURE_OF_MODEL_TYPE.get(model_type, family.architecture if family else "")


def lacks_taps(architecture: str) -> bool:
    """Tells whether the architecture is known, and llama.cpp's graph for it exposes no layer inputs."""
    return bool(architecture) and architecture not in TAPPED_ARCHITECTURES


@dataclass(frozen=True)
class TargetFacts:
    """The properties of a target that a drafter must match, and the checks that it does."""

    name: str
    width: int  # the hidden size
    layers: int
    tokenizer: Metadata
    architecture: str = ""  # empty if it is not known
    has_rope_sections: bool = False  # whether it uses mRoPE

    @classmethod
    def read(cls, source: Source) -> "TargetFacts":
        if isinstance(source, Gguf):
            return cls.from_header(source.header)
        config = text_config(source.config)
        width, layers = config.count("hidden_size"), config.count("num_hidden_layers")
        tokenizer = read_tokenizer(source, config.count("vocab_size"))
        has_sections = any(
            config.section(key).get("mrope_section") for key in ("rope_parameters", "rope_scaling")
        )
        return cls(source.argument, width, layers, tokenizer, architecture_of(source), has_sections)

    @classmethod
    def from_header(cls, header: GgufHeader) -> "TargetFacts":
        header_tokens(header)  # This refuses a file with no tokenizer.
        return cls(
            header.name,
            header.count("embedding_length"),
            header.count("block_count") - header.count("nextn_predict_layers", 0),
            {
                key: entry
                for key, entry in header.metadata.items()
                if key.startswith("tokenizer.") and entry.value != []  # GGUFWriter refuses empty arrays.
            },
            header.architecture,
            bool(header.get(f"{header.architecture}.rope.dimension_sections")),
        )

    @property
    def scales_embedding(self) -> bool:
        """Tells whether the target multiplies its embedding by the square root of its hidden size.

        A drafter that borrows the embedding must then do the same.
        """
        return self.architecture.startswith("gemma")

    @property
    def tokens(self) -> list[bytes]:
        tokens: list[bytes] = self.tokenizer["tokenizer.ggml.tokens"].value
        return tokens

    def mismatch(self, drafter: str, cause: str) -> Eagle3Error:
        """Returns the error for a drafter that was trained for another target."""
        return Eagle3Error(
            f"The drafter {drafter} is for another target than {self.name}: {cause}. "
            "Pair it with the model that it was trained for."
        )

    def check_fit(self, drafter: str, *, width: int, vocabulary_size: int, taps: list[int]) -> None:
        """Refuses a drafter whose hidden size, vocabulary size or taps do not fit this target."""
        if width != self.width:
            raise self.mismatch(drafter, f"it expects a hidden size of {width}, not {self.width}")
        if vocabulary_size != len(self.tokens):
            raise self.mismatch(
                drafter, f"it expects a vocabulary of {vocabulary_size} tokens, not {len(self.tokens)}"
            )
        if not all(0 <= tap <= self.layers for tap in taps):
            raise self.mismatch(
                drafter,
                f"it taps the inputs of layers {taps}, and the target has layers 0 to {self.layers - 1}",
            )

    def check_head(self, head: GgufHeader) -> None:
        """Refuses a file with only an MTP head that belongs to another model."""
        if self.architecture not in (head.architecture, ""):
            raise self.mismatch(head.name, f"it is the head of a {head.architecture} model")
        self.check_made_for(head, width=head.count("embedding_length"), taps=[])

    def first_different_token(self, draft_model: "TargetFacts") -> int | None:
        """Returns the id of an ordinary token that a draft model spells differently, or None if none is.

        The sizes of one family differ in their padding and in a few special tokens, which does not count.
        """
        for one, other in ((self, draft_model), (draft_model, self)):
            types, tokens = one.tokenizer.get("tokenizer.ggml.token_type"), other.tokens
            kinds = types.value if types and isinstance(types.value, list) else []
            for id, token in enumerate(one.tokens):
                is_special = id < len(kinds) and kinds[id] not in _ORDINARY_TOKENS
                if not is_special and tokens[id : id + 1] != [token]:
                    return id
        return None

    def check_same_words(self, draft_model: "TargetFacts") -> None:
        """Refuses a draft model whose ordinary tokens differ from this target's, as llama-server does."""
        if (id := self.first_different_token(draft_model)) is not None:
            raise Eagle3Error(
                f"{draft_model.name} cannot draft for {self.name}: their vocabularies differ, first "
                f"at token {id}. Give a smaller model of the same family as -md."
            )

    def check_made_for(self, drafter: GgufHeader, *, width: int, taps: list[int]) -> None:
        """Does `check_fit` for a drafter's GGUF, and also compares the layer count and tokens in it."""
        name, tokens = drafter.name, header_tokens(drafter)
        self.check_fit(name, width=width, vocabulary_size=len(tokens), taps=taps)
        if (layers := drafter.count("target_block_count", self.layers)) != self.layers:
            raise self.mismatch(name, f"it expects {layers} layers, not {self.layers}")
        # Fine-tunes rename a few reserved tokens and are still good targets.
        if sum(ours != theirs for ours, theirs in zip(tokens, self.tokens, strict=True)) > len(tokens) // 50:
            raise self.mismatch(name, "their tokenizers differ")


def header_tokens(header: GgufHeader) -> list[bytes]:
    """Returns the tokens of a GGUF's vocabulary, and refuses a file that has none."""
    tokens = header.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list) or not tokens or not isinstance(tokens[0], bytes):
        raise Eagle3Error(f"{header.name} has no tokenizer. Pass the GGUF of a text model.")
    return tokens
