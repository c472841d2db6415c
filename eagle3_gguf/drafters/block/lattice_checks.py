"""Checks on the header of a DFlash2 or LiLiCorr drafter, for what would abort llama.cpp."""

import math

from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.block.facts import LILICORR, BlockFacts
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.gguf_header import GgufHeader
from eagle3_convert.targets.facts import header_tokens
from eagle3_gguf.llama.preflight import require

# The graph adds these to floats as they are.
_ADDED = ("_conv_base", "slot_embedding.weight", "rank_embedding.weight", "attention_bias.bias")
# These count the tensors that llama.cpp's graph makes, with a little to spare.
_LAYER_TENSORS, _SCORER_LAYER_TENSORS, _OTHER_TENSORS = 46, 36, 150
_CONVOLUTIONS, _CONVOLUTION_TENSORS, _KERNEL_ROW_TENSORS = 4, 6, 8
_MIN_GRAPH_SIZE = 1024


def check_lattice(header: GgufHeader, facts: BlockFacts) -> None:
    """Refuses a lattice that llama.cpp would load, and then fail to compute."""
    require(facts.candidates <= len(header_tokens(header)), header, "it has more candidates than tokens")
    for name, tensor in header.tensors.items():
        require(tensor.type == TensorType.F32 or not name.endswith(_ADDED), header, f"its {name} is not F32")
    scorer_layers = 0
    if facts.method == LILICORR:
        epsilon, scorer_layers = header.get("lilicorr.vector_eps"), header.get("lilicorr.num_layers")
        require(
            isinstance(epsilon, float) and 0 <= epsilon < math.inf, header, f"its vector_eps is {epsilon}"
        )
        require(type(scorer_layers) is int, header, "its lilicorr.num_layers is not a count")
    if _overflows_graph(header, facts, scorer_layers):
        raise Eagle3Error(
            f"{header.name} is a variant that is not supported: with its layers and a conv_kernel_size of "
            f"{header.count('conv_kernel_size', 0)}, its graph is larger than the pinned llama.cpp can "
            "schedule. Use another drafter."
        )


def _overflows_graph(header: GgufHeader, facts: BlockFacts, scorer_layers: int) -> bool:
    """Returns whether the graph has more tensors than llama.cpp allows, which depends on the file's count.

    Its scheduler has room for about the next power of two, but that must hold the weights as well.
    """
    kernel = min(header.count("conv_kernel_size", 0), facts.block_size)
    convolutions = _CONVOLUTIONS * (_CONVOLUTION_TENSORS + _KERNEL_ROW_TENSORS * kernel) if kernel else 0
    made = header.count("block_count") * (_LAYER_TENSORS + convolutions)
    made += scorer_layers * _SCORER_LAYER_TENSORS + _OTHER_TENSORS
    for_each_weight = 12 * max(1, facts.block_size // 8) if header.count("selector_rank", 0) else 8
    allowed = max(_MIN_GRAPH_SIZE, for_each_weight * len(header.tensors))
    return made > allowed or made + len(header.tensors) > 1 << (allowed - 1).bit_length()
