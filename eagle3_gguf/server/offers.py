"""Prepares the models that a server may load later, so that loading one needs no network."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.text import valid_text
from eagle3_convert.readers.gguf_header import read_header
from eagle3_convert.readers.sources import ModelArgument
from eagle3_gguf.api.service import Service
from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.engine import Engine
from eagle3_gguf.loading.catalogue import ModelFacts, matching_name, models_in, name_of
from eagle3_gguf.loading.listing import local_models_with_drafters
from eagle3_gguf.loading.load import fetch_sources, has_room_beside
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.defaults import NO_DRAFTER
from eagle3_gguf.text.template_file import read_template

ServiceMaker = Callable[[Engine, str], Service]  # It takes a loaded model and its name.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Offer:
    """A model whose files are on this machine. `arguments` are `Engine`'s, apart from the models."""

    name: str
    sources: ModelSources
    arguments: dict[str, Any]
    facts: ModelFacts
    service_maker: ServiceMaker
    # Offers with the same files and template, such as two tags of one of Ollama's models, are loaded once.
    identity: tuple[object, ...]

    @classmethod
    def fetch(cls, name: str, arguments: dict[str, Any], service_maker: ServiceMaker) -> "Offer":
        """Downloads and converts the target and the drafter that `Engine`'s arguments ask for."""
        config = EngineConfig.parse(**arguments)
        template = read_template(Path(config.chat_template_file)) if config.chat_template_file else None
        sources = fetch_sources(config)
        facts = ModelFacts.of(path := sources.target_file(), read_header(path), template)
        others = {key: value for key, value in arguments.items() if key not in ("model", "draft")}
        identity = (os.path.realpath(path), sources.drafter_file(), template)
        return cls(name, sources, others, facts, service_maker, identity)

    def fits_beside(self, engines: list[Engine]) -> bool:
        """Returns whether the model can join some loaded ones without giving up context or speed."""
        config, fits = EngineConfig.parse(**self.arguments), [engine.fit for engine in engines]
        return has_room_beside(self.sources.fetched(), config, fits)

    def open_engine(self) -> Engine:
        return Engine(self.sources.fetched(), **self.arguments)

    def make_service(self, engine: Engine) -> Service:
        return self.service_maker(engine, self.name)


def fetch_offers(
    first_name: str | None,
    arguments: dict[str, Any],
    service_maker: ServiceMaker,
    added: Sequence[ModelArgument],
    folder: Path | None,
    *,
    with_local: bool,
) -> dict[str, Offer]:
    """Returns the offers by name. With a `first_name`, the first is the model in `Engine`'s `arguments`.

    The others take those arguments too, except for the drafter and the chat template. A fault in an `added`
    model is an error, but one that was found in the `folder` or on the machine is only left out.
    """
    found: list[tuple[str, Path, Path | None]] = []
    if folder:
        found += [(name, path, None) for name, path in models_in(folder)]
    if with_local:
        found += [(valid_text(each.name), each.path, own) for each, own in local_models_with_drafters()]
    offers = {first_name: Offer.fetch(first_name, arguments, service_maker)} if first_name else {}

    def add(name: str, model: ModelArgument, drafter: Path | None = None) -> None:
        draft = NO_DRAFTER if arguments["draft"] == NO_DRAFTER else drafter
        own = {"model": model, "draft": draft, "chat_template_file": None}
        offer = Offer.fetch(name, arguments | own, service_maker)
        if (taken := matching_name(name, offers)) is None:
            offers[name] = offer
        elif not offers[taken].sources.target_file().samefile(offer.sources.target_file()):
            raise Eagle3Error(f"Two models would have the name {name}. Rename one of the files.")

    for model in added:
        add(name_of(model), model)
    for name, path, drafter in found:
        try:
            add(name, path, drafter)
        except Eagle3Error as error:
            logger.warning("%s is left out. %s", path, error)
    if not offers:
        raise Eagle3Error("There is no model to serve. Give one with -m, or get one with `eagle3-gguf pull`.")
    return offers
