"""Describes how each trainer lays out an EAGLE-3 checkpoint. A new trainer is a new row in `DIALECTS`."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig

TAP_COUNT = 3  # the number of taps that llama.cpp's graph takes

NESTED_TAPS = "eagle_config.eagle_aux_hidden_state_layer_ids"
TOP_LEVEL_TAPS = "eagle_aux_hidden_state_layer_ids"
_ANGELSLIM_TAPS = "aux_hidden_states_layer_ids"
_DEEPSPEC_TAPS = "target_layer_ids"
TAP_KEYS = (NESTED_TAPS, TOP_LEVEL_TAPS, _ANGELSLIM_TAPS, _DEEPSPEC_TAPS)
LAYER_PREFIXES = ("midlayer.", "layers.0.")


@dataclass(frozen=True)
class Dialect:
    """The conventions of one trainer's checkpoints."""

    name: str
    architectures: tuple[str, ...]  # the class names that its configs give
    layer_prefix: str  # the start of the names of its layer's tensors
    # The config lists the tapped layers under `tap_key`. Adding `tap_shift` to an id there gives a tap.
    tap_key: str | None = None
    tap_shift: int = 0
    trains_at_default_rope_base: bool = False  # whether it can ignore the config's rope_theta
    mark: str | None = None  # a config key that only this trainer writes


_COMMON_CLASS_NAME = ("LlamaForCausalLMEagle3",)
_TORCHSPEC = Dialect("TorchSpec", _COMMON_CLASS_NAME, "midlayer.", NESTED_TAPS, 1, mark="_torchspec_version")
DIALECTS = (
    Dialect("SafeAILab", ("LlamaForCausalLM",), "midlayer.", trains_at_default_rope_base=True),
    Dialect("SpecForge", _COMMON_CLASS_NAME, "midlayer.", NESTED_TAPS, 1),
    Dialect("ModelOpt", _COMMON_CLASS_NAME, "layers.0.", NESTED_TAPS, 1),
    _TORCHSPEC,
    Dialect("AngelSlim", ("Eagle3LlamaForCausalLM",), "midlayer.", _ANGELSLIM_TAPS, 1, True),
    Dialect("speculators", ("Eagle3Speculator", "Eagle3DraftModel"), "layers.0.", TOP_LEVEL_TAPS),
    Dialect("DeepSpec", ("Qwen3Eagle3Model",), "layers.0.", _DEEPSPEC_TAPS, 1),
)
# Unsupported drafters are recognised by a part of their class name, in lower case.
_OTHER_DRAFTERS = {
    "peagle": "a P-EAGLE drafter, which drafts in parallel",
    "deepseek": "a drafter with latent attention (MLA), which is not supported",
    "lilicorr": "a variant of LiLiCorr that is not supported",
    "dflash": "a variant of DFlash that is not supported",
    "dspark": "a variant of DSpark that is not supported",
    "medusa": "a Medusa head, not EAGLE-3",
}
_EARLIER_EAGLES = ("EagleSpeculator", "EagleLlamaForCausalLM", "LlamaForCausalLMEagle", "EAGLEModel")


def find_dialect(config: CheckpointConfig, tensors: Collection[str] = ()) -> Dialect:
    """Returns the dialect of a checkpoint, and refuses one that is not a known EAGLE-3 layout.

    Three trainers write the same class name, so the names of the `tensors`, if given, help to decide.
    """
    named = [dialect for dialect in DIALECTS if config.architecture in dialect.architectures]
    if not named:
        raise _unknown_layout_error(config)
    prefix = next((each for each in LAYER_PREFIXES if any(name.startswith(each) for name in tensors)), None)
    dialect = max(named, key=lambda each: (each.mark in config.values, each.layer_prefix == prefix))
    if dialect is _TORCHSPEC:
        # Its export for vLLM adds 1 to the ids of Kimi's drafters alone.
        shifted = prefix == "layers.0." and config.get("model_type") == "kimi_k2"
        key = NESTED_TAPS if config.section("eagle_config").get(TOP_LEVEL_TAPS) else TOP_LEVEL_TAPS
        dialect = replace(dialect, tap_key=key, tap_shift=0 if shifted else 1)
    return replace(dialect, layer_prefix=prefix or dialect.layer_prefix)


def _unknown_layout_error(config: CheckpointConfig) -> Eagle3Error:
    name = config.architecture
    kind = next((kind for mark, kind in _OTHER_DRAFTERS.items() if mark in name.lower()), None)
    if name in _EARLIER_EAGLES or (name == "Qwen2ForCausalLM" and config.get("draft_vocab_size") is None):
        kind = "an EAGLE-1 or EAGLE-2 drafter"
    return Eagle3Error(
        f"{config.describe('architectures')}, so it is {kind or 'not in a known EAGLE-3 layout'}. Use an "
        f"EAGLE-3 drafter from one of: {', '.join(dialect.name for dialect in DIALECTS)}; or a "
        "DFlash, DFlash2, DSpark or LiLiCorr drafter of a class that llama.cpp's converter knows."
    )
