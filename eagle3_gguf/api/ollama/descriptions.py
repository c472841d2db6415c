"""Describes models as Ollama's `/api/tags`, `/api/show` and `/api/ps` do."""

import hashlib
from datetime import datetime, timezone

from eagle3_gguf.api.reply import Json
from eagle3_gguf.llama.chat_template import ChatTemplate
from eagle3_gguf.loading.catalogue import ModelFacts
from eagle3_gguf.text.reasoning import tags_of_template

# Clients compare this with the versions in which Ollama gained tools, thinking and structured output.
OLLAMA_VERSION = "0.13.4"


def _common(facts: ModelFacts) -> Json:
    millions = facts.parameters / 1e6
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": facts.architecture,
        "families": [facts.architecture],
        "parameter_size": f"{millions / 1000:.1f}B" if millions >= 1000 else f"{millions:.2f}M",
        "quantization_level": facts.quantisation,
    }
    return {
        "modified_at": datetime.fromtimestamp(facts.modified, timezone.utc).isoformat(),
        "details": details,
    }


def tags_entry(name: str, facts: ModelFacts) -> Json:
    """Returns a model's entry in `/api/tags`. The digest hashes the name, size and date, not the file."""
    digest = hashlib.sha256(repr((name, facts.size, facts.modified)).encode()).hexdigest()
    return {"name": name, "model": name, "size": facts.size, "digest": digest} | _common(facts)


def show_reply(facts: ModelFacts) -> Json:
    """Returns the body of `/api/show`. Every model can call tools, if only by our own instruction."""
    thinks = tags_of_template(ChatTemplate(facts.template, bos="", eos="")) is not None
    return _common(facts) | {
        "template": facts.template,
        "model_info": facts.metadata | {"general.parameter_count": facts.parameters},
        "capabilities": ["completion", "tools", *["thinking"] * thinks],
    }
