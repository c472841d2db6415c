"""Reads from a `dflash` GGUF how its drafter must be run."""

from dataclasses import dataclass

from eagle3_convert.drafters.layer_options import DESCRIPTIONS, bias_options
from eagle3_convert.drafters.taps import MAX_TAPS, are_taps
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import header_tokens, lacks_taps

BLOCK_ARCHITECTURE = "dflash"
MASK_KEY = "tokenizer.ggml.mask_token_id"
MAX_BLOCK = 32
MAX_MARKOV_BLOCK = 16  # llama.cpp's graph can run out of nodes for a longer chain.
STREAM_COPIES = 4  # the only count of hyper-connections that llama.cpp computes

DFLASH, DFLASH2, DSPARK, LILICORR = "DFlash", "DFlash2", "DSpark", "LiLiCorr"
QWEN3, MISTRAL = "Qwen3", "Mistral Large 4"

# These targets' graphs offer the last layer's output as a tap.
_WITH_LAST_TAP = ("deepseek4", "mistral-large4", "nemotron_h", "nemotron_h_moe", "minimax-m3", "mimo2")


@dataclass(frozen=True)
class BlockFacts:
    """The properties of a block drafter that decide how it is run."""

    backbone: str
    taps: tuple[int, ...]
    block_size: int
    mask_token: int
    has_markov_head: bool
    has_confidence_head: bool
    first_draft_row: int  # 0 if the row of the anchor (the last known token) gives a draft, else 1
    is_causal: bool
    sliding_window: int  # 0 if there is no window
    # DFlash2 and LiLiCorr score a lattice: each row's few candidates, after each candidate of the row before.
    lattice_method: str | None = None
    candidates: int = 0  # in each row of the lattice
    layer_options: tuple[str, ...] = ()  # With any of these, it needs our own graph.

    @classmethod
    def read(cls, header: GgufHeader, vocabulary_size: int | None = None) -> "BlockFacts":
        """Reads and checks a GGUF's header. `vocabulary_size` is needed only if it has no tokens."""

        def require(holds: bool, key: str, what: str) -> None:
            if not holds:
                raise Eagle3Error(f"{header.name} cannot be run: its {key} must {what}. Convert it again.")

        def flag(key: str, default: bool) -> bool:
            require(isinstance(value := header.get(f"dflash.{key}", default), bool), key, "be true or false")
            return bool(value)

        taps, mask = header.get("dflash.target_layers"), header.get(MASK_KEY)
        require(are_taps(taps), "target_layers", f"list 1 to {MAX_TAPS} layers")
        require(
            type(mask) is int and 0 <= mask < (vocabulary_size or len(header_tokens(header))),
            MASK_KEY,
            "name a token",
        )
        has_markov_head = "markov_w1.weight" in header.tensors
        lattice_method, candidates = None, 0
        if not has_markov_head and (lattice := _lattice_of(header)):
            lattice_method, key = lattice
            candidates, width = header.get(key), header.count("embedding_length")
            fits = type(candidates) is int and 0 < candidates <= width // (abs(candidates) + 1)
            require(fits, key, f"be a positive k for which k(k + 1) <= {width}")
        first_row = 0 if flag("sample_from_anchor", has_markov_head) and not lattice_method else 1
        size = header.count("block_size", None if has_markov_head or lattice_method else 16)
        max_size = MAX_MARKOV_BLOCK if has_markov_head else MAX_BLOCK
        require(first_row < size <= max_size, "block_size", f"be from {first_row + 1} to {max_size}")
        backbone = MISTRAL if "dflash.attention.kv_lora_rank" in header.metadata else QWEN3
        if header.count("hyper_connection.count", 0):
            backbone = "DeepSeek-V4.1" if flag("hyper_connection.single_pass", False) else "DeepSeek-V4"
        return cls(
            backbone,
            tuple(taps),
            size,
            mask,
            has_markov_head,
            has_markov_head and "conf_proj.weight" in header.tensors,
            first_row,
            flag("attention.causal", False),
            header.count("attention.sliding_window", 0),
            lattice_method,
            candidates,
            tuple(bias_options(header.tensors)) if backbone == QWEN3 else (),
        )

    @property
    def method(self) -> str:
        return DSPARK if self.has_markov_head else self.lattice_method or DFLASH

    @property
    def spec_type(self) -> str:
        """Returns llama-server's --spec-type for this drafter."""
        return f"draft-{self.method.lower()}"

    @property
    def most_drafts(self) -> int:
        """Returns the maximum number of tokens that one block can draft."""
        return self.block_size - self.first_draft_row

    @property
    def is_deepseek(self) -> bool:
        return self.backbone.startswith("DeepSeek")

    @property
    def needs_whole_block(self) -> bool:
        """Tells whether every row must be decoded however few drafts are wanted, as for LiLiCorr's scorer."""
        return self.lattice_method == LILICORR

    @property
    def window_on_host(self) -> int:
        """Returns the sliding window that eagle3-gguf must enforce itself, or 0.

        All rows of a V4 block see the same window, but llama.cpp slides it row by row. So llama.cpp is told
        of a wider one, and the drafter drops the older positions from the KV cache itself.
        """
        return self.sliding_window if self.backbone == "DeepSeek-V4" else 0

    def trouble_in_llama_server(self, architecture: str, layers: int | None) -> str | None:
        """Returns why stock llama-server is unfit for the drafter, or None if it is fit.

        `architecture` and `layers` are the target's, and are empty and None if they are not known.
        """
        if self.layer_options:
            return f"cannot run it, because it has {DESCRIPTIONS[self.layer_options[0]]}"
        if lacks_taps(architecture):
            return f"cannot run it, because it has no taps for {architecture}"
        if layers in self.taps and architecture not in _WITH_LAST_TAP:
            return "cannot run it, because it has a tap after the last layer"
        if not (self.has_markov_head or self.first_draft_row):
            return "would draft badly with it, because it drafts from the anchor's row with no Markov head"
        return None


def _lattice_of(header: GgufHeader) -> tuple[str, str] | None:
    """Returns the method of a drafter that scores a lattice, and the key that counts a row's candidates."""
    if "selector_hidden.weight" in header.tensors:
        return DFLASH2, "dflash.selector_top_k"
    return (LILICORR, "lilicorr.candidate_topk") if "lilicorr.hidden_size" in header.metadata else None
