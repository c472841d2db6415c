"""Describes the models and the server's settings, in llama-server's shapes."""

from importlib.metadata import version

from eagle3_convert.files.text import valid_text
from eagle3_gguf.api.llama_server.replies import default_settings
from eagle3_gguf.api.reply import Json
from eagle3_gguf.api.service import Service
from eagle3_gguf.engine import Engine
from eagle3_gguf.loading.catalogue import ModelFacts
from eagle3_gguf.server.served import ModelSet


def _card(name: str, facts: ModelFacts, engine: Engine | None) -> Json:
    card = {"id": name, "object": "model", "created": int(facts.modified), "owned_by": "eagle3-gguf"}
    if engine is None:
        return card
    model = engine.prompter.model
    meta = {
        "n_vocab": model.vocabulary_size,
        "n_ctx": engine.ctx_size,
        "n_ctx_train": model.trained_context,
        "n_embd": model.width,
        "n_params": facts.parameters,
    }
    return card | {"meta": meta}


def model_card(engine: Engine, service: Service) -> Json:
    """Returns a loaded model's entry in `/v1/models`."""
    return _card(service.name, ModelFacts.of(engine.model_path, engine.prompter.model.header), engine)


def model_cards(models: ModelSet) -> dict[str, Json]:
    """Returns each model's entry in `/v1/models`, by name. Only those that are loaded have `meta`."""
    engines = {name: model.engine for name, model in models.loaded().items()}
    return {name: _card(name, facts, engines.get(name)) for name, facts in models.facts.items()}


def properties(engine: Engine, service: Service) -> Json:
    """Returns the body of `/props`."""
    prompter, params = engine.prompter, default_settings(service.defaults)
    return {
        "default_generation_settings": {"params": params, "n_ctx": engine.ctx_size},
        "total_slots": engine.parallel,
        "model_alias": service.name,
        "model_path": valid_text(engine.model_path),
        "modalities": {"vision": False, "video": False, "audio": False},
        "chat_template": prompter.template.source,
        "bos_token": prompter.bos,
        "eos_token": prompter.eos,
        "build_info": f"eagle3-gguf {version('eagle3-gguf')}",
        "device": engine.device,
        "kernels": engine.kernels,
        "drafting": {
            "drafter": engine.draft_path and valid_text(engine.draft_path),
            "lookup": engine.lookup,
            "chain": engine.chain,
        },
    }
