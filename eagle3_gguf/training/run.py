"""This module runs a whole training: collect, fit, export, measure. A rerun resumes an interrupted one."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from eagle3_convert import convert_drafter
from eagle3_convert.errors import Eagle3Error
from eagle3_convert.files.outputs import remove_partial_files
from eagle3_convert.readers.gguf_rows import EMBEDDING, GgufRows
from eagle3_convert.readers.sources import Gguf, ModelArgument, Source, locate
from eagle3_convert.roles import check_roles
from eagle3_convert.targets.facts import TargetFacts
from eagle3_gguf.config import limits
from eagle3_gguf.loading.sources import ModelSources
from eagle3_gguf.models.cache import cache_folder
from eagle3_gguf.models.defaults import target_argument
from eagle3_gguf.process.muting import muted
from eagle3_gguf.process.torch_state import seed_torch, set_torch_threads
from eagle3_gguf.system.cpu import choose_threads
from eagle3_gguf.text.prompt_files import PromptCase
from eagle3_gguf.training import export, plot
from eagle3_gguf.training.collect import collect, has_room
from eagle3_gguf.training.corpus import Corpus
from eagle3_gguf.training.existing_drafter import ExistingDrafter
from eagle3_gguf.training.folders import OutputFolder, make_folder
from eagle3_gguf.training.initialisation import prewired
from eagle3_gguf.training.offload import load_target
from eagle3_gguf.training.recipe import DEFAULT_VOCABULARY, Hardware, Measuring, Recipe, Shape, choose_taps
from eagle3_gguf.training.saved_fit import SavedFit
from eagle3_gguf.training.shards import Origin, ShardFolder
from eagle3_gguf.training.tables import new_tables
from eagle3_gguf.training.trainer import Trainer, TrainingState, choose_device
from eagle3_gguf.training.verdict import HeldOutPrompts, Verdict, judge

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """The results of a training run."""

    target: Source
    data: Path  # the folder of shards
    drafter: Path | None  # the GGUF, unless the run only collected
    verdict: Verdict | None = None  # set if the run was given `measuring`, and made a drafter


def run_training(
    model: ModelArgument | None, cases: Sequence[PromptCase] | None, output: Path | None, recipe: Recipe,
    hardware: Hardware, *, init: ModelArgument | None = None, data_folder: Path | None = None,
    measuring: Measuring | None = None,
) -> Trained:  # fmt: skip
    """Collects the target's answers, fits a drafter to them, and exports it.

    With no `cases` the target writes its own prompts. If the recipe has no minutes to fit, it only collects.
    With `measuring`, the drafter is then timed against the target's default, and replaces it if it wins.
    """
    device, job = choose_device(hardware.device), _Job(model, init, recipe)
    origin = Origin(job.target.identity(), job.name, job.taps)
    data_key = _digest(origin.identity, job.taps, recipe.ctx_size, recipe.max_tokens, *(cases or ()))
    folder = _expanded(data_folder or cache_folder() / "training" / f"{job.name}-{data_key}")
    key = _digest(data_key, replace(recipe, outtype=Recipe.outtype), job.start and job.start.file.identity())
    saved = SavedFit(folder, key)
    results = OutputFolder(_expanded(output or Path(f"{job.name}-eagle3")), key)
    if recipe.fit_minutes:
        results.check(is_resuming=saved.exists())

    threads = choose_threads(hardware.threads)
    with _locked(folder):
        data = ShardFolder(folder, origin)
        if not saved.exists() and has_room(data, recipe, job.facts.width):
            with ExitStack() as stack:
                loaded = load_target(job.target_file, hardware.n_gpu_layers, job.context, threads, stack)
                collect(loaded, cases, data, recipe, threads)
        if not recipe.fit_minutes:
            return Trained(job.source, folder, None)
        set_torch_threads(threads)
        with _explaining_out_of_memory():
            fit = job.fit(corpus := Corpus(data.shards), saved, device)
        drafter, verdict = job.export(fit, data, results), None
        if measuring:
            del fit  # The engines are fitted to the memory that is free.
            torch.cuda.empty_cache()
            prompts = HeldOutPrompts(cases or (), measuring.spare_prompts, corpus.trained_keys, recipe)
            verdict = job.measure(drafter, prompts, hardware, measuring)
            results.add_to_summary({"verdict": verdict.as_json()})
        # While the fit is saved, the same command goes straight to exporting and measuring.
        if not (verdict and verdict.can_retry):
            saved.delete()
    return Trained(job.source, folder, drafter, verdict)


class _Job:
    """A target and the drafter to train for it. The constructor checks both, before any work is done."""

    def __init__(self, model: ModelArgument | None, init: ModelArgument | None, recipe: Recipe) -> None:
        if init and (recipe.width or recipe.vocabulary):
            raise Eagle3Error(
                "--init keeps that drafter's width and vocabulary. Drop --width and --vocabulary."
            )
        self._recipe, self.source = recipe, locate(target_argument(model, None))
        drafter = locate(init, drafter=True) if init else None
        check_roles(self.source, drafter, "-m", "--init")
        models = ModelSources(self.source, drafter)
        self.name = (Path(self.source.file).stem if isinstance(self.source, Gguf) else self.source.name)[:60]
        self.target_file = models.target_file()
        self.target = GgufRows(self.target_file)
        self.facts = TargetFacts.from_header(self.target.header)
        self.context = min(recipe.ctx_size, self.target.header.count("context_length", recipe.ctx_size))
        for table in (EMBEDDING, self.target.head):
            self.target.read(table, slice(1))
        self.start = start = ExistingDrafter(path, self.target) if (path := models.drafter_file()) else None
        self.taps = start.taps if start else choose_taps(self.facts.layers)
        self._shape = start.shape if start else Shape.new(self.facts.width, len(self.taps), recipe.width)

    def fit(self, corpus: Corpus, saved: SavedFit, device: torch.device) -> TrainingState:
        recipe, weights = self._recipe, corpus.token_weights(len(self.facts.tokens))
        if saved.exists():
            fit = saved.load()
            logger.info("Resuming the fit after step %d", fit.progress.steps)
        else:
            if saved.has_siblings():
                logger.info("An unfinished fit with other flags is saved there too. This is a new one.")
            fit = self._new_fit(corpus, weights)
            saved.save(fit)
        logger.info("Fitting %s answer tokens on %s", f"{corpus.answer_tokens:,}", device)
        Trainer(fit, corpus, weights, recipe, device, adapting=bool(self.start)).run(lambda: saved.save(fit))
        saved.save(fit)
        return fit

    def _new_fit(self, corpus: Corpus, token_weights: torch.Tensor) -> TrainingState:
        if self.start:
            return TrainingState(self.start.network(), self.start.tables())
        recipe, shape = self._recipe, self._shape
        seed_torch(recipe.seed)
        tables = new_tables(self.target, token_weights, shape.width, recipe.vocabulary or DEFAULT_VOCABULARY)
        return TrainingState(prewired(shape, corpus, tables.embedding), tables)

    def export(self, fit: TrainingState, data: ShardFolder, results: OutputFolder) -> Path:
        recipe, folder = self._recipe, results.path
        collected = {"collected_tokens": data.tokens, "collect_minutes": data.seconds / 60}
        results.claim(collected | {"recipe": asdict(recipe), "checks": asdict(fit.progress)["checks"]})
        export.write_checkpoint(
            folder,
            fit.network,
            fit.tables,
            taps=self.taps,
            target=_portable_name(self.source),
            context=self.target.header.count("context_length", recipe.ctx_size),
            window=max(data.longest, limits.DEFAULT_DRAFT_WINDOW),
        )
        plot.plot_accuracy(fit.progress.checks, folder / "training.png")
        drafter = folder / f"{self.name}-eagle3-{recipe.outtype.upper()}.gguf"
        # The converter would explain how it reads the checkpoint, which matters only for other trainers'.
        with muted("eagle3_convert.eagle3.conversion"):
            convert_drafter(folder, self.target_file, drafter, recipe.outtype)
        return drafter

    def measure(
        self, drafter: Path, prompts: HeldOutPrompts, hardware: Hardware, measuring: Measuring
    ) -> Verdict:
        arguments = {"model": self.source.argument, "draft": drafter, "ctx_size": self.context}
        arguments |= {"threads": hardware.threads, "n_gpu_layers": hardware.n_gpu_layers}
        return judge(self.target_file, arguments, prompts, 60 * measuring.minutes)


def _digest(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii([part.prompt if isinstance(part, PromptCase) else part]).encode())
    return digest.hexdigest()[:12]


def _expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))


def _portable_name(target: Source) -> str:
    """Returns a name that still leads to the target from another working directory."""
    return (
        os.path.abspath(_expanded(target.argument))
        if target.local_files()
        else target.argument.partition(":")[0]
    )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    make_folder(folder, "--data")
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
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        raise Eagle3Error(
            "The fit ran out of memory. Close other programs, or use another --device."
        ) from error
