"""The table of llama.cpp's values of --spec-type, with how each is served here."""

from typing import NamedTuple

from eagle3_convert.errors import Eagle3Error

NO_SPECULATION = "none"


class SpecType(NamedTuple):
    """Says what one value of --spec-type stands for."""

    # The drafters that llama-server runs under this name, each by its `DrafterKind.spec_type`.
    runs: tuple[str, ...] = ()
    # The mark in the name of such a drafter's file, where a repository ships one beside its models.
    mark: str | None = None
    is_lookup: bool = False  # whether it drafts from the text itself, which our lookup does


_NGRAM_TYPES = ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache")
SPEC_TYPES = {
    NO_SPECULATION: SpecType(),
    "draft-simple": SpecType(("draft-simple",)),
    "draft-eagle3": SpecType(("draft-eagle3",), "eagle3-"),
    "draft-mtp": SpecType(("draft-mtp",), "mtp-"),  # an MTP head, or Gemma 4's assistant
    "draft-dflash": SpecType(("draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr"), "dflash-"),
    "draft-dflash2": SpecType(("draft-dflash2",), "dflash-"),
    "draft-lilicorr": SpecType(("draft-lilicorr",), "dflash-"),
    "draft-dspark": SpecType(("draft-dspark",), "dspark-"),
    **dict.fromkeys(_NGRAM_TYPES, SpecType(is_lookup=True)),
}


def parse_spec_types(text: str) -> dict[str, SpecType]:
    """Returns the types in a list that commas separate, and refuses a name that llama.cpp does not have."""
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in SPEC_TYPES]:
        raise Eagle3Error(
            f"--spec-type {unknown[0]!r} is not supported. Leave it out, or choose from: "
            f"{', '.join(SPEC_TYPES)}."
        )
    return {name: SPEC_TYPES[name] for name in names}
