"""This module loads the target for collecting, with as many layers on the GPUs as their memory holds."""

from contextlib import ExitStack, suppress
from pathlib import Path

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.engine_config import EngineConfig
from eagle3_gguf.llama.model import LlamaModel
from eagle3_gguf.loading.layout import DeviceLayout, choose_layout
from eagle3_gguf.loading.memory_fit import fit_to_memory
from eagle3_gguf.loading.pair import ModelFiles
from eagle3_gguf.training.generation import MIN_RUNNING


def load_target(
    target_file: Path, gpu_layers: int | None, context: int, threads: int, stack: ExitStack
) -> LlamaModel:
    """Loads the target until `stack` closes. `gpu_layers` is kept if given, and otherwise fitted."""
    layout = choose_layout(DeviceFlags(gpu_layers), stack)
    if gpu_layers is None and layout.placement.devices:
        layout = _fitted(ModelFiles(target_file, None), layout, context, threads)
    return stack.enter_context(LlamaModel(target_file, layout.gpu_layers, placement=layout.target_placement))


def _fitted(files: ModelFiles, layout: DeviceLayout, context: int, threads: int) -> DeviceLayout:
    """Leaves room for enough texts to make the passes efficient or, failing that, for one."""

    def with_room_for(texts: int) -> DeviceLayout:
        config = EngineConfig(threads=threads, ctx_size=context, parallel=texts, no_draft=True)
        return fit_to_memory(files, config, layout).setup.layout

    with suppress(Eagle3Error):
        return with_room_for(MIN_RUNNING)
    try:
        return with_room_for(1)
    except Eagle3Error as error:  # `train` has no --fit, but it fits nothing if -ngl is given.
        raise Eagle3Error(str(error).replace("--fit off", "Giving -ngl")) from error
