"""Keeps the import paths, names and class members of earlier releases working after they have moved.

Both packages call `install` when they are imported. It is here because this one may not import the other.

An entry of the table starts with a released module, and goes on over any indented lines. Its words are:

    = module     The released module is now this one, and both paths give the same object.
    module:      The names that follow are in this module. Before any such word, they have not left.
    name         This name kept its spelling.
    old>new      This name was changed.
    .old>new     This member of the class before it was changed.

A package whose modules have all left needs no entry. Reading, setting or deleting an old name acts on the new
one, whose module is imported only then.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_CONVERTER = """
blocks.converting = block.conversion
blocks.deepseek = block.deepseek  PREFIX>STAGE_PREFIX plan>plan_deepseek
blocks.deepseek_settings = block.deepseek_settings  Stage>StageSettings
blocks.describing = block.description
    describe_gguf>describe_block_gguf describe_checkpoint>describe_block_checkpoint
blocks.facts = block.facts  ARCHITECTURE>BLOCK_ARCHITECTURE
blocks.mxfp4 = block.mxfp4  GROUP>GROUP_SIZE
blocks.parts = block.common  Block>BlockSettings
blocks.qwen3 = block.qwen3  ARCHITECTURES>CONFIG_ARCHITECTURES plan>plan_qwen3
config = readers.config  Config>CheckpointConfig
copying = writers.copying  Encoded>EncodedTensor
dialects = eagle3.dialects
    drafters.detection: DEEPSEEK_V4 DEEPSEEK_V41 holds_dspark is_drafter named_target
doubts = eagle3.config_warnings  doubts>config_warnings hint>rope_base_hint
draft_vocabulary = drafters.draft_vocabulary  MAPS>VOCABULARY_MAPS
    drafters.tensors: HEAD>CHECKPOINT_HEAD
drafter
    eagle3.conversion: plan>plan_eagle3
drafter_checkpoint = eagle3.checkpoint  DrafterCheckpoint>Eagle3Checkpoint settings_of>read_eagle3_config
    drafters.tensors: EMBEDDING>CHECKPOINT_EMBEDDING
drafter_tensors = eagle3.tensors
    drafters.tensors: with_common_names folded
fp8 = readers.fp8
    readers.exl3: refuse_exl3
gguf_header = readers.gguf_header
gguf_rows = readers.gguf_rows
hub = readers.hub
inputs = files.inputs
    files.text: valid_text
layer = transformer.layer  Layer>LayerSettings
manifest = readers.manifest  Entry>TensorEntry
metadata = writers.metadata
mtp = targets.mtp
outputs = files.outputs
overrides = drafters.overrides
packing = eagle3.packing  ARCHITECTURE>PACK_ARCHITECTURE FORMAT_VERSION>PACK_VERSION
reports = drafters.reports
rewiring
    drafters.changes: can_change_rope_base
rope = transformer.rope
sources = readers.sources
taps = drafters.taps  GIVEN>GIVEN_RULE
    eagle3.taps: read_taps
target = targets.conversion
target_facts = targets.facts
    formats: DRAFTER_ARCHITECTURES
    roles: names_a_drafter holds_a_drafter check_roles
tokenizer = targets.tokenizer
    targets.remedy: PASS_A_GGUF
weights = readers.weights
wiring = eagle3.wiring
writer = writers.writer
"""

_RUNTIME = """
api.grammars = api.request_grammar
api.llama_adapter = api.llama_cpp_python.adapter
api.llama_style = api.llama_cpp_python.methods  LlamaStyle>LlamaCppPythonMethods
api.logprobs = api.openai.logprobs
api.messages = api.chat_prompt
api.replies = api.openai.replies
api.requests = api.openai.requests  Items>BoundedList Model>RequestModel Generation>GenerationRequest
    api.llama_server.requests: TokenizeRequest DetokenizeRequest
api.usage = api.openai.usage

bench.peaks = bench.peak_memory
bench.plot  draw>plot_benchmark
bench.prompts
    text.prompt_files: Case>PromptCase read_prompts
bench.race = bench.contenders
    Answer>TimedAnswer Run>PromptAnswers enter_peer>start_peer_contender line_up>make_contenders
    race>run_contenders

chat.conversation = cli.terminal_chat.conversation
chat.markdown_stream = cli.terminal_chat.markdown_stream
chat.parser = text.answer_parser
chat.reading = text.answer_reader  Answer>AnswerReader
chat.reasoning = text.reasoning  Marks>ReasoningTags marks_of>reasoning_tags_of
chat.template = llama.chat_template  Message>TemplateMessage
chat.terminal = cli.terminal_chat.terminal
chat.tools.choosing = text.tools.detection  form_of>detect_format
chat.tools.form = text.tools.call_format  Form>ToolCallFormat TaggedForm>TaggedFormat
chat.tools.hermes = text.tools.hermes
chat.tools.llama3 = text.tools.llama3
chat.tools.qwen_xml = text.tools.qwen_xml

checking.report = check.report  as_text>format_report
checking.run = check.run  check_pair>evaluate_pair
checking.samples = check.recording  AT_ONCE>PARALLEL_ANSWERS Sample>RecordedAnswer
checking.scoring = check.scoring  DEPTH>SCORED_DEPTH Score>AcceptanceScore
checking.suspects = check.suspects
checking.templates = check.templates

cli.device_flags
    cli.switches: complete_switches CommandWithSwitches
    _legacy: with_device_flags
cli.options  Json>AsJson
    _legacy: Chain DraftWindow MaxTokens MinP NoLookup NoTree RepeatPenalty Seed StockKernels Stop
        TemplateFile TopK TopP engine_arguments
cli.pasted = cli.llama_server_flags  sift>drop_llama_server_flags PastedCommand>LlamaServerCommand

constraints.gbnf = text.grammars.gbnf
constraints.matcher = text.grammars.matcher
constraints.rules = text.grammars.rules
constraints.schema = text.grammars.schema

decoding.planner = decoding.planning.plan
    MAX_UNREAD>MAX_UNCOMPUTED most_drafts>max_drafts plan_prompts>plan_prefill
    decoding.planning.chain_planner: ChainPlanner
decoding.sequence  shared_length>common_prefix_length
    Sequence>TokenSequence .unread>uncomputed .settled>committed .pause>snapshot_at .answering>has_output
        .running>is_decoding .needs>top_k_needed
decoding.statistics  Tally>RoundCounters
decoding.steering = decoding.logits_processors  Steering>LogitsProcessors
decoding.tree = drafters.tree

doctor.cards = doctor.gpus  Card>SystemGpu find_cards>find_gpus
doctor.findings  find_cards>find_gpus
doctor.report  as_text>format_findings

drafters.block
    drafters.block.drafter: BlockDrafter
    drafters.block.kind: KIND>BLOCK
drafters.eagle3
    drafters.eagle3.drafter: Eagle3Drafter
    drafters.eagle3.kind: KIND>EAGLE3
drafters.kind  Sizes>DrafterSizes Kind>DrafterKind
drafters.kinds = drafters.registry
drafters.mtp
    drafters.mtp.checks: ARCHITECTURES>MTP_ARCHITECTURES
    drafters.mtp.kind: KIND>MTP
drafters.protocol  Reach>DraftLimits chains>draft_chains
drafters.small_model
    drafters.small_model.kind: KIND>SMALL_MODEL
drafters.stepping  lanes_for_a_slot>lanes_per_slot

fitting.estimate = loading.estimate  Setup>LoadPlan
    _legacy: Estimator
fitting.fitter = loading.memory_fit  Fit>MemoryFit
    _legacy: fit_memory
fitting.shares = loading.layer_split

kernels.choice = kernels.selection
kernels.ledger = kernels.cell_map  Share>BatchSpan Ledger>CellMap

known = models.known  Known>KnownTarget KNOWN>KNOWN_TARGETS

llama
    process.pin: PINNED_VERSION
llama.base_context = llama.context  Context .listed>default_top_k .shortlist>top_k
    llama.clock: Clock
    llama.kv_cache: MAX_LANES
    llama.output_arrays: giving_address>returning_address floats_at
llama.batch
    llama.batch_memory: RowMemory FeatureMemory BatchMemory
llama.block_context = drafters.block.context
llama.block_preflight = drafters.block.checks
    check_drafter>check_block_file check_target>check_block_target check_pair>check_block_pair
llama.catcher = llama.hidden_state_hook  Catcher>HiddenStateHook .has_caught>has_captured
llama.context
    drafters.eagle3.context: Eagle3Context
    llama.taps: FINAL_STATE
    llama.target_context: TargetContext taps_to_catch>taps_needing_hook TAPPED_ARCHITECTURES
llama.deep_stack = process.deep_stack  call_with_room_for>call_with_stack_for
llama.digest = llama.device_top_k  Source>DeviceTensor Digest>DeviceTopK
llama.draft_context  DraftContext>LlamaDraftContext
    llama.output_arrays: states_at
llama.ggml = ggml.bindings
    ggml.workbench: Workbench workbench
    _legacy: gpu_names
llama.guesses = llama.guess_picker
llama.host_steps = drafters.eagle3.cpu_operations  HostSteps>CpuOperations
llama.library = process.library
    process.llama_log: take_error recording_log logging_call logger
    _legacy: has_gpu
llama.load_settings
    _legacy: key_overrides
llama.model
    _legacy: Model
llama.outputs = llama.device_outputs  MAX_SHORTLIST>MAX_TOP_K Shortlist>TopK DeviceOutputs .shortlist>top_k
llama.preflight
    drafters.eagle3.checks: check_drafter>check_eagle3_file check_target>check_eagle3_target
        check_pair>check_eagle3_pair drafter_taps>eagle3_taps
    drafters.header_checks: check_drafter_tensors check_borrowing
llama.quantize = models.quantize
llama.sampler  Sampler .needs>top_k_needed
llama.workers = llama.rpc_workers

loading
    loading.decoder: CPU_SHARED_PIECE>CPU_PREFILL_CHUNK GPU_SHARED_PIECE>GPU_PREFILL_CHUNK ATTENTION_CHUNK
    loading.load: saved_costs
    loading.pair: Pair>ModelPair Files>ModelFiles open_pair
    loading.sizing: RECURRENT_DEPTH DRAFTER_BATCH CPU_LEAVES CPU_WIDTH GPU_LEAVES GPU_WIDTH
    _legacy: Blueprint make_decoder make_tree_decoder make_drafter load_pair

memory = system.memory  mappings_count>has_address_space_limit
    process.heap: share_one_heap>use_one_heap release_free_memory

models
    loading.sources: Models>ModelSources
    models.cache: cache_folder
    models.conversion: Converted convert
    models.defaults: DEFAULT_MODEL NO_DRAFTER DEFAULT_TARGET>TARGET_OF_LONE_DRAFTER target_argument
        BUNDLED_DRAFTER>EXAMPLE_DRAFTER
    models.writing: default_file_name convert_target

placing.flags = config.device_flags  Items>ListArgument
placing.layout = loading.layout  lay_out>choose_layout Layout>DeviceLayout .whole_placement>target_placement

planning.candidates = decoding.planning.candidates  LEAST_SCORE>MIN_SCORE
    Candidates .prospects>select_frontier
planning.choice = decoding.planning.decisions
planning.confidence = decoding.planning.calibration  Odds>Calibrator
planning.costs = decoding.planning.costs
planning.curve = decoding.planning.cost_curve  Curve>CostCurve .doubts>deviations
planning.measuring = decoding.planning.saved_costs
planning.resting = decoding.planning.backoff
    Rest>Backoff .is_awake>allows_drafting .end>note_drafted .meet_new_text>note_new_sequence
        .go_on>note_idle_round
planning.tree_planner = decoding.planning.tree_planner

prompt_files = text.prompt_files  Case>PromptCase
prompting = text.prompter

reference.block  Sight>AttentionRule

server.answering = server.admission  Batch>PieceBatch Desk>AdmissionControl
server.app  api.llama_server.prompts: MAX_TOKENIZED
server.describing = server.model_info
server.running = server.lifecycle

settings = config.limits
    config.sampling: PENALTY_WINDOW Sampling FineSampling>ExtraSampling
    process.signals: ENDING_SIGNALS
    system.cpu: MAX_THREADS choose_threads default_threads
sizing = loading.sizing  has_choice_of_cache>can_use_small_cache most_in_a_chain_pass>max_chain_tokens
    _legacy: choose_context_size

training.answering = training.generation
training.corpus  Rows>TrainingBatch
training.existing = training.existing_drafter
training.export  CONFIG>CONFIG_FILE WEIGHTS>WEIGHTS_FILE
training.fit = training.trainer  Check>AccuracyCheck Progress>FitProgress Fit>TrainingState
training.plot  draw>plot_accuracy
training.prewiring = training.initialisation
training.prompts = training.questions
training.run  train>run_training
training.samples  Record>TokenRows Sample>TrainingSample
training.saving = training.saved_fit
training.shards  FORMAT_VERSION>SHARD_VERSION
training.tables  TargetTable .shares>fractions
"""


class Moves:
    """The table, parsed. Every module is under its full name."""

    def __init__(self, tables: dict[str, str]) -> None:
        self.modules: set[str] = set()  # the released modules that have entries, and their packages
        self.successors: dict[str, str] = {}  # old module -> new module
        self.names: dict[str, dict[str, tuple[str, str]]] = {}  # old module -> old name -> new module, name
        self.members: dict[str, list[tuple[str, str, str]]] = {}  # new module -> class, old and new member
        for package, table in tables.items():
            for entry in filter(None, table.replace("\n ", " ").splitlines()):
                self._add(package, entry.split())

    def _add(self, package: str, words: list[str]) -> None:
        module = home = f"{package}.{words.pop(0)}"
        parts = module.split(".")
        self.modules.update(".".join(parts[: end + 1]) for end in range(len(parts)))
        if words[0] == "=":
            home = self.successors[module] = f"{package}.{words[1]}"
            del words[:2]
        place, owner = home, ""
        for word in words:
            old, _, new = word.partition(">")
            if word.endswith(":"):
                place = f"{package}.{word[:-1]}"
            elif word.startswith("."):
                self.members.setdefault(place, []).append((owner, old[1:], new))
            else:
                owner = new or old
                if (place, owner) != (home, old):
                    self.names.setdefault(module, {})[old] = place, owner


MOVES = Moves({"eagle3_convert": _CONVERTER, "eagle3_gguf": _RUNTIME})


class _MovedName:
    """An attribute of a module that stands for a name elsewhere."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else getattr(import_module(self._module), self._name)

    def __set__(self, instance: object, value: object) -> None:
        setattr(import_module(self._module), self._name, value)

    def __delete__(self, instance: object) -> None:
        delattr(import_module(self._module), self._name)


class _RenamedMember:
    """An attribute of a class that stands for another. Unlike `__getattr__`, it slows no other lookup."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(owner, self._name, self) if instance is None else getattr(instance, self._name)

    def __set__(self, instance: object, value: object) -> None:
        setattr(instance, self._name, value)

    def __delete__(self, instance: object) -> None:
        delattr(instance, self._name)


class _ModuleWithOldNames(ModuleType):
    """Each such module has a subclass of its own, which holds the old names and leaves its globals alone."""

    def __dir__(self) -> list[str]:
        old = [name for name in dir(type(self)) if isinstance(getattr(type(self), name, None), _MovedName)]
        return sorted({*super().__dir__(), *old})

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":  # Without it, `import *` would see only the globals.
            return [each for each in dir(self) if not each.startswith("_")]
        # Importing a module used to import others, which then were attributes of their packages.
        if f"{self.__name__}.{name}" in MOVES.modules:
            return import_module(f"{self.__name__}.{name}")
        return super().__getattribute__(name)  # This raises the error again, as Python worded it.


def _add_old_names(module: ModuleType, old_path: str) -> None:
    names = {old: _MovedName(*new) for old, new in MOVES.names.get(old_path, {}).items()}
    if names or hasattr(module, "__path__"):
        base = type(module) if isinstance(module, _ModuleWithOldNames) else _ModuleWithOldNames
        module.__class__ = type("module", (base,), names)


class _RemovedModuleLoader:
    """Loads a path that has no file any more, as its successor or else as an empty package."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__
        if path in MOVES.successors:
            # An import returns whatever is in sys.modules afterwards, so the successor keeps its own spec.
            module = sys.modules[path] = import_module(MOVES.successors[path])
        _add_old_names(module, path)


class _AmendingLoader:
    """Runs one of today's modules with its own loader, and then adds the old names and members."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _add_old_names(module, self._spec.name)
        for owner, old, new in MOVES.members.get(self._spec.name, ()):
            setattr(getattr(module, owner), old, _RenamedMember(new))


class _Finder:
    """Takes part in the imports of the modules that the table names, and in no others."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is None or not (name in MOVES.modules or name in MOVES.members):
            return None
        loader: Any = _RemovedModuleLoader()
        if name in MOVES.successors:
            return ModuleSpec(name, loader)
        for finder in sys.meta_path:
            spec = None if isinstance(finder, _Finder) else finder.find_spec(name, path, target)
            # A removed package may leave a folder of bytecode behind, which is found without an origin.
            if spec and spec.origin:
                spec.loader = _AmendingLoader(spec)  # type: ignore[assignment]
                return spec
        return ModuleSpec(name, loader, is_package=True)


def install(package: str) -> None:
    """Makes a package's released paths importable. It must run before the table's modules are imported."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _add_old_names(sys.modules[package], package)
