"""Reads an EAGLE-3 drafter's taps from its config, in which trainers number the layers in two ways."""

from typing import Any

from eagle3_convert.drafters.taps import MAX_TAPS, Taps, are_taps, usual_taps
from eagle3_convert.eagle3.dialects import TAP_KEYS, Dialect
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.readers.config import CheckpointConfig


def read_taps(config: CheckpointConfig, dialect: Dialect, target_layers: int | None) -> Taps:
    """Returns the taps that the config lists, or the usual ones if it lists none."""
    stated = CheckpointConfig(
        {key: ids for key in TAP_KEYS if (ids := _look_up(config, key)) not in (None, [])}, config.origin
    )
    if not stated.values:
        layers = () if target_layers is None else usual_taps(target_layers)
        return Taps(layers, "assumed, as the config lists none: 2, N/2 and N - 3 of N layers")
    # The dialect's own key comes first.
    key, *others = sorted(stated.values, key=lambda key: key != dialect.tap_key)
    ids = stated.get(key)
    if not are_taps(ids):
        raise stated.invalid(key, f"a list of 1 to {MAX_TAPS} layer numbers")
    shift, reason = _tap_shift(stated, key, dialect, target_layers)
    layers = tuple(id + shift for id in ids)
    for other in others:
        if stated.get(other) not in (ids, list(layers)):
            raise Eagle3Error(f"{stated.describe(other)}, which contradicts {key}. Choose with --taps.")
    return Taps(layers, f"{key} is {ids}, read as layer {'outputs' if shift else 'inputs'} {reason}")


def _tap_shift(
    stated: CheckpointConfig, key: str, dialect: Dialect, target_layers: int | None
) -> tuple[int, str]:
    """Returns 0 if the listed ids mean layer inputs and 1 if they mean outputs, with the reason."""
    ids = stated.get(key)
    if target_layers in ids:
        return 0, f"because no layer's output has the number {target_layers}"
    if key == dialect.tap_key:
        proviso = (
            f", unless the target has {max(ids)} layers"
            if dialect.tap_shift and target_layers is None
            else ""
        )
        return dialect.tap_shift, f"as {dialect.name} means them{proviso}"
    # Another tool wrote this key. Every trainer's first tap is input 2, which shows how that tool counts.
    if ids[0] in (1, 2):
        return 2 - ids[0], f"because they start at {ids[0]}"
    raise Eagle3Error(
        f"{stated.describe(key)}, but {dialect.name} does not use that key, so the numbers could mean layer "
        "inputs or outputs. Give the inputs with --taps; `eagle3-gguf check` will tell if they are one off."
    )


def _look_up(config: CheckpointConfig, dotted_key: str) -> Any:
    section, _, key = dotted_key.rpartition(".")
    return (config.section(section) if section else config).get(key)
