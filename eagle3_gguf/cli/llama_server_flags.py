"""Lets `serve` take a llama-server command line, by dropping or refusing the flags that it lacks."""

import logging
import os
import re
from typing import Any

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.cli.switches import CommandWithSwitches, complete_switches

# These flags ask for what `serve` always does, so they are dropped silently.
_ALWAYS_ON = """
    --jinja --metrics -cb --cont-batching --no-context-shift --cache-prompt --no-mmproj -kvu --kv-unified
    --swa-full --webui --ui --warmup
"""
# These two lists tune llama-server, and change neither answers nor access. They are dropped with a warning.
_IGNORED_ALONE = """
    --mlock --no-mmap --no-warmup --slots --no-slots --perf --no-perf --spec-default -v --verbose
    --log-disable --no-webui --no-ui
"""
_IGNORED_WITH_VALUE = """
    -tb --threads-batch --threads-http -td --threads-draft --poll --prio -lm --load-mode
    -ctkd -ctvd --cache-reuse -cram --cache-ram --keep -sps --slot-prompt-similarity --sse-ping-interval
    -cd --ctx-size-draft --draft --draft-n --draft-max --draft-min --draft-n-min
    --draft-p-min --spec-draft-n-max --spec-draft-n-min --spec-draft-p-min -lv --verbosity --log-verbosity
    -sm --split-mode -mg --main-gpu --numa
"""
# These flags are refused, each with its reason and a remedy.
_REFUSED = {
    "--lora --lora-scaled": "LoRA adapters are not supported. Merge it into the model with llama-export-lora",
    "-mm --mmproj -mmu --mmproj-url": "images and audio are not supported. Leave it out to serve text only",
    "--embedding --embeddings --rerank --reranking": "this server only generates text. Leave it out",
    "--ssl-key-file --ssl-cert-file": "this server speaks plain HTTP. Put a TLS proxy in front of it",
    "--chat-template --no-jinja": "there are no built-in templates. Use the model's, or --chat-template-file",
    "--offline": "set HF_HUB_OFFLINE=1 instead",
    "--dynatemp-range --adaptive-target": "that sampler is not supported. Leave it out",
    "--samplers": "the samplers' order is fixed. Leave it out",
    "--rope-scaling --rope-scale --yarn-orig-ctx": "the model's own RoPE is used. Leave it out",
    "-hff --hf-file": "the file goes in -hf. Use -hf org/name/file.gguf, or -hf org/name:Q4_K_M",
}

logger = logging.getLogger(__name__)


def drop_llama_server_flags(arguments: list[str], takes_value: dict[str, bool]) -> list[str]:
    """Returns the arguments without llama-server's other flags, and refuses any flag that is unknown.

    `takes_value` has an entry for each flag of `serve`. Unknown flags cannot be left to the parser, which
    would read -mx as -m x.
    """
    kept, ignored, refusals, rest = [], [], [], arguments[::-1]
    while rest:
        flag, joined, _ = (argument := rest.pop()).partition("=")
        needs_next = bool(rest) and not joined
        # Our own flags are kept, as are words that are not flags, and short flags with a number, like -c4096.
        if (
            flag in takes_value
            or not re.fullmatch(r"--?[a-zA-Z][\w-]*", flag)
            or re.fullmatch(r"-\w\d+", flag)
        ):
            kept += [argument, rest.pop()] if needs_next and takes_value.get(flag) else [argument]
        elif flag in f"{_IGNORED_ALONE} {_IGNORED_WITH_VALUE}".split():
            ignored.append(flag)
            if needs_next and flag in _IGNORED_WITH_VALUE.split():
                rest.pop()
        elif flag not in _ALWAYS_ON.split():
            reason = next((why for flags, why in _REFUSED.items() if flag in flags.split()), None)
            refusals.append(f"{flag}: {reason or 'serve has no such flag. See eagle3-gguf serve --help'}.")
    if refusals:
        raise Eagle3Error(" ".join(refusals))
    if ignored:
        logger.warning("These flags of llama-server have no effect here: %s.", ", ".join(ignored))
    return kept


class LlamaServerCommand(CommandWithSwitches):
    """A command that also accepts those of llama-server's flags that it can safely ignore.

    A first argument that is not a flag is the model, as it is for `chat`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and not args[0].startswith("-"):
            args = ["-m", *args]
        kept = drop_llama_server_flags(complete_switches(args), self.takes_value(ctx))
        if kept.count("-m") + kept.count("--model") > 1:
            logger.warning("Only the last -m counts. To offer several models, use --add-model.")
        if variables := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
            logger.warning(
                "These variables of llama-server are not read: %s. Use flags.", ", ".join(variables)
            )
        return super().parse_args(ctx, kept)
