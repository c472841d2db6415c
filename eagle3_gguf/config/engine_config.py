"""The settings of one engine, which every step of loading reads."""

from dataclasses import dataclass, field, fields
from typing import Any

from eagle3_convert.readers.sources import ModelArgument
from eagle3_gguf.config import limits
from eagle3_gguf.config.device_flags import DeviceFlags
from eagle3_gguf.config.limits import check_optional
from eagle3_gguf.system.cpu import MAX_THREADS, choose_threads


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """`Engine`'s arguments, under the same names. None leaves a choice to the loader."""

    threads: int
    model: ModelArgument | None = None
    draft: ModelArgument | None = None
    chat_template_file: ModelArgument | None = None
    ctx_size: int | None = None
    parallel: int | None = None
    batch_size: int | None = None
    stock_kernels: bool = False
    no_draft: bool = False
    chain: int | None = None
    no_lookup: bool = False
    no_tree: bool = False
    draft_window: int | None = None
    devices: DeviceFlags = field(default_factory=DeviceFlags)
    draft_fp8_cache: bool = False

    @classmethod
    def parse(cls, *, threads: int | None = None, **arguments: Any) -> "EngineConfig":
        """Checks `Engine`'s arguments. Those that are not fields here belong to `DeviceFlags`."""
        check_optional("The thread count (-t)", threads, -1, MAX_THREADS)
        own = {each.name: arguments.pop(each.name) for each in fields(cls) if each.name in arguments}
        config = cls(threads=choose_threads(threads), devices=DeviceFlags.parse(**arguments), **own)
        config.check()
        return config

    def check(self) -> None:
        """Refuses numbers that are out of range."""
        check_optional("The context size (-c)", self.ctx_size, 0, limits.MAX_CONTEXT)
        check_optional("The chain length (--chain)", self.chain, 1, limits.MAX_CHAIN)
        check_optional(
            "The drafter's window (--draft-window)",
            self.draft_window,
            limits.MIN_DRAFT_WINDOW,
            limits.MAX_CONTEXT,
        )
        if self.parallel != limits.AUTO_PARALLEL:
            check_optional("The number of requests at once (-np)", self.parallel, 1, limits.MAX_PARALLEL)
        check_optional("The batch size (-b, -ub)", self.batch_size, 1, limits.MAX_INT32)

    def plans_trees(self, *, has_drafter: bool) -> bool:
        """Returns whether the tree planner sizes the drafts. Otherwise they are fixed chains, or absent."""
        return not (self.chain or self.no_draft or (self.no_lookup and not has_drafter))
