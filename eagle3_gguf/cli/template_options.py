"""The flag group for the chat template's variables and for reasoning."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from eagle3_convert.files.inputs import parse_json_object

if TYPE_CHECKING:
    from eagle3_gguf.engine import Engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ReasoningOptions:
    """The flags that `generate`, `chat` and `serve` share."""

    chat_template_kwargs: Annotated[str, Option(metavar="JSON", help="Variables for the chat template.")] = (
        "{}"
    )
    reasoning: Annotated[
        Literal["on", "off", "auto"],
        Option("-rea", "--reasoning", help="Sets the chat template's enable_thinking."),
    ] = "auto"
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "none"],
        Option(help="none leaves reasoning in the answer, with its tags."),
    ] = "auto"

    def variables(self) -> dict[str, Any]:
        """Returns the template's variables. --chat-template-kwargs overrides --reasoning."""
        thinking = {} if self.reasoning == "auto" else {"enable_thinking": self.reasoning == "on"}
        return thinking | parse_json_object(self.chat_template_kwargs, "--chat-template-kwargs")

    def generate_arguments(self) -> dict[str, Any]:
        """Returns these flags as the keywords of `Engine.generate`."""
        return {
            "chat_template_kwargs": self.variables(),
            "separate_reasoning": self.reasoning_format != "none",
        }


def warn_if_reasoning_is_fixed(engine: "Engine", variables: dict[str, Any]) -> None:
    """Warns if reasoning is switched on or off, and the chat template has no such switch."""
    if "enable_thinking" in variables and not engine.prompter.template.reads("enable_thinking"):
        logger.warning("This chat template does not read enable_thinking, so reasoning cannot be switched.")
