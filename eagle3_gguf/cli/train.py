"""Defines the `eagle3-gguf train` command."""

import importlib.util
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.bench.prompts import BUNDLED_PROMPTS
from eagle3_gguf.cli import options
from eagle3_gguf.cli.flag_groups import with_flag_groups
from eagle3_gguf.text.prompt_files import MAX_TRAINING_BYTES, read_prompts
from eagle3_gguf.training.recipe import DEFAULT_VOCABULARY, DEFAULT_WIDTH, Hardware, Measuring, Recipe


@dataclass(frozen=True, kw_only=True)
class _RecipeOptions:
    """The flags that set the fields of `Recipe`, under the same names."""

    collect_minutes: Annotated[float, Option(help="The time limit for collecting the target's answers.")] = (
        Recipe.collect_minutes
    )
    disk_gb: Annotated[float, Option(help="The disk limit for the collected answers.")] = Recipe.disk_gb
    fit_minutes: Annotated[float, Option(help="The time limit for training; 0 only collects answers.")] = (
        Recipe.fit_minutes
    )
    epochs: Annotated[float, Option(help="The most epochs over the answers.")] = Recipe.epochs
    ctx_size: Annotated[
        int, Option(*options.CTX_SIZE_FLAG, help="The context size, for a prompt and its answer together.")
    ] = Recipe.ctx_size
    max_tokens: Annotated[int, Option(*options.N_PREDICT_FLAG, help="The most tokens in an answer.")] = (
        Recipe.max_tokens
    )
    width: Annotated[
        int | None, Option(help=f"The drafter's hidden size. [default: at most {DEFAULT_WIDTH}]")
    ] = None
    vocabulary: Annotated[
        int | None, Option(help=f"The size of the draft vocabulary. [default: {DEFAULT_VOCABULARY}]")
    ] = None
    outtype: Annotated[str, Option(help="The GGUF's type: f32, f16, bf16, q8_0 or q4_0.")] = Recipe.outtype
    seed: Annotated[int, Option(*options.SEED_FLAG, help="The seed for the answers and for training.")] = (
        Recipe.seed
    )


@with_flag_groups
def train(
    *,
    model: options.Model = None,
    prompts: Annotated[
        Path | None,
        Option(help="JSON Lines, or text with one prompt a line. [default: the target writes its own]"),
    ] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FOLDER", help="The folder to write. [default: TARGET-eagle3]"),
    ] = None,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="Fine-tune this drafter, instead of training a new one.")
    ] = None,
    data: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Where the answers are kept. [default: in the cache folder]"),
    ] = None,
    recipe_options: _RecipeOptions,
    threads: options.Threads = None,
    n_gpu_layers: Annotated[
        int | None,
        Option(
            *options.GPU_LAYERS_FLAG,
            parser=options.parse_gpu_layers,
            metavar="N",
            help="The target's layers to offload to the GPUs: a number, all or auto. "
            "[default: as many as fit]",
        ),
    ] = None,
    device: Annotated[
        str, Option(help="The torch device for training: auto, cpu, cuda, cuda:N or mps.")
    ] = Hardware.device,
    measure_minutes: Annotated[
        float, Option(help="The time limit for comparing the drafter with the default; 0 skips that.")
    ] = Measuring.minutes,
) -> None:
    """Train a drafter for a model, and make it the default if it is faster.

    After an interruption, the same command resumes the run.
    """
    recipe, hardware = Recipe(**asdict(recipe_options)), Hardware(threads, n_gpu_layers, device)
    measuring = Measuring(measure_minutes, read_prompts(BUNDLED_PROMPTS))
    cases = read_prompts(prompts, MAX_TRAINING_BYTES) if prompts else None
    if importlib.util.find_spec("torch") is None:
        raise Eagle3Error("Training needs torch. In the clone, run `pip install -e '.[torch]'`.")
    # This module loads torch and llama.cpp, which other commands must run without.
    from eagle3_gguf.training import run

    trained = run.run_training(
        model, cases, output, recipe, hardware, init=init, data_folder=data, measuring=measuring
    )
    print(f"The answers stay in {trained.data}. Delete it when you no longer need them.", file=sys.stderr)
    if trained.drafter and trained.verdict:
        print(trained.drafter, flush=True)
        print(trained.verdict.describe(trained.target.argument, trained.drafter), file=sys.stderr)
