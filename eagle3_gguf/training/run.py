"""A whole training run: collect, fit, export. Run again after any interruption, it goes on where it was."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from eagle3_convert import convert_drafter
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.gguf_rows import GgufRows
from eagle3_convert.outputs import remove_partial_files
from eagle3_convert.sources import Gguf, ModelArgument, Source
from eagle3_convert.target_facts import TargetFacts
from eagle3_gguf import settings
from eagle3_gguf.llama.model import ALL_LAYERS, Model
from eagle3_gguf.models import Models, cache_folder
from eagle3_gguf.prompt_files import Case
from eagle3_gguf.training import export, plot
from eagle3_gguf.training.collect import collect, is_spent
from eagle3_gguf.training.corpus import Corpus, Rows
from eagle3_gguf.training.existing import ExistingDrafter
from eagle3_gguf.training.fit import Fit, Trainer, choose_device
from eagle3_gguf.training.network import Network
from eagle3_gguf.training.prewiring import prewire
from eagle3_gguf.training.recipe import DEFAULT_VOCABULARY, Hardware, Recipe, Shape, choose_taps
from eagle3_gguf.training.saving import SavedFit
from eagle3_gguf.training.shards import Origin, ShardFolder
from eagle3_gguf.training.tables import new_tables

_PREWIRING_TOKENS = 8192

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    target: Source
    data: Path
    drafter: Path | None  # the GGUF, unless the run only collected


def train(
    model: ModelArgument | None, cases: Sequence[Case] | None, output: Path | None, recipe: Recipe,
    hardware: Hardware, *, init: ModelArgument | None = None, data_folder: Path | None = None,
) -> Trained:  # fmt: skip
    """With no `cases` the target writes its own prompts, and with no minutes to fit it only collects."""
    device = choose_device(hardware.device)
    if init and (recipe.width or recipe.vocabulary):
        raise Eagle3Error("--init keeps that drafter's width and vocabulary. Drop --width and --vocabulary.")
    models = Models.locate(model, init, no_draft=init is None)
    target = GgufRows(target_file := models.target_file())
    facts, name = TargetFacts.from_header(target.header), _name_of(models.target)
    start = ExistingDrafter(path, target) if (path := models.drafter_file()) else None
    taps = start.taps if start else choose_taps(facts.layers)
    shape = start.shape if start else Shape.new(facts.width, len(taps), recipe.width)
    origin = Origin(target.identity(), name, taps)

    output = output or Path(f"{name}-eagle3")
    drafter_file = output / f"{name}-eagle3-{recipe.outtype.upper()}.gguf"
    asked = cases and _digest([case.prompt for case in cases])
    folder = data_folder or cache_folder() / "training" / f"{name}-{_digest(origin.identity, taps, asked)}"
    saved = SavedFit(folder, _digest(origin.identity, asked, recipe, start and start.file.identity()))
    if recipe.fit_minutes:
        _check_output(output, drafter_file, is_resuming=saved.exists())

    threads = hardware.threads if hardware.threads and hardware.threads > 0 else settings.default_threads()
    with _holding(folder):
        data = ShardFolder(folder, origin)
        if data.shards:
            logger.info("Going on from the %s tokens in %s", f"{data.tokens:,}", folder)
        if not saved.exists() and not is_spent(data, recipe, facts.width):
            layers = ALL_LAYERS if hardware.n_gpu_layers is None else hardware.n_gpu_layers
            with Model(target_file, layers) as loaded:
                collect(loaded, cases, data, recipe, threads)
        if not recipe.fit_minutes:
            return Trained(models.target, folder, None)

        torch.set_num_threads(threads)
        corpus = Corpus(data.shards)
        weights = corpus.token_weights(len(facts.tokens))
        if saved.exists():
            fit = saved.load()
            logger.info("Resuming the fit after step %d", fit.progress.steps)
        elif start:
            fit = Fit(start.network(), start.tables())
        else:
            fit = _new_fit(target, shape, corpus, weights, recipe)
        saved.save(fit)
        logger.info("Fitting %s answer tokens on %s", f"{corpus.answer_tokens:,}", device)
        with _memory_explained():
            Trainer(fit, corpus, weights, recipe, device, adapting=bool(start)).run(lambda: saved.save(fit))
        saved.save(fit)

        _make_folder(output, "-o")
        export.write_checkpoint(
            output,
            fit.network,
            fit.tables,
            taps=taps,
            target=_lasting_name(models.target),
            context=target.header.count("context_length", recipe.ctx_size),
            window=max(data.longest, settings.DEFAULT_DRAFT_WINDOW),
        )
        summary = {
            "collected_tokens": data.tokens,
            "collect_minutes": data.seconds / 60,
            "recipe": asdict(recipe),
        }
        export.write_json(output / "training.json", summary | {"checks": asdict(fit.progress)["checks"]})
        plot.draw(fit.progress.checks, output / "training.png")
        convert_drafter(output, target_file, drafter_file, recipe.outtype)
        saved.delete()
    return Trained(models.target, folder, drafter_file)


def _new_fit(target: GgufRows, shape: Shape, corpus: Corpus, weights: torch.Tensor, recipe: Recipe) -> Fit:
    torch.manual_seed(recipe.seed)
    tables = new_tables(target, weights, shape.width, recipe.vocabulary or DEFAULT_VOCABULARY)
    samples = next(corpus.batches(min(_PREWIRING_TOKENS, corpus.answer_tokens), recipe.seed))
    prewire(
        network := Network(shape), Rows.of(samples, torch.device("cpu")), tables.embedding, corpus.opening
    )
    return Fit(network, tables)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _name_of(target: Source) -> str:
    return (Path(target.file).stem if isinstance(target, Gguf) else target.name)[:60]


def _lasting_name(target: Source) -> str:
    """One that still leads to the target from another working directory."""
    return os.path.abspath(target.argument) if target.local_files() else target.argument.partition(":")[0]


def _check_output(folder: Path, drafter_file: Path, *, is_resuming: bool) -> None:
    """Before the hour's work, not after."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise Eagle3Error(f"Cannot write to {folder}. Give -o a folder that you can write to.")
    is_finished = os.path.lexists(drafter_file)
    is_taken = any(os.path.lexists(folder / name) for name in (export.CONFIG, export.WEIGHTS))
    if is_finished or (is_taken and not is_resuming):
        raise Eagle3Error(
            f"{folder} already holds a model, which would be lost. Choose another folder with -o."
        )


def _make_folder(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Eagle3Error(
            f"Cannot make {folder}: {error.strerror}. Choose another folder with {flag}."
        ) from error


@contextmanager
def _holding(folder: Path) -> Iterator[None]:
    _make_folder(folder, "--data")
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise Eagle3Error(
            f"Another run is using {folder}. Wait for it, or choose another with --data."
        ) from None
    with held:
        remove_partial_files(folder)
        yield


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        raise Eagle3Error(
            "The fit ran out of memory. Close other programs, or use --device cpu or a smaller --width."
        ) from error
