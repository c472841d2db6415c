"""This module loads the compiled backend, and enables it for one call at a time."""

import ctypes
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from gguf import GGMLQuantizationType as TensorType

from eagle3_convert.readers.gguf_header import NewerType
from eagle3_gguf.ggml import bindings
from eagle3_gguf.kernels.codebooks import CODEBOOK_TYPES, codebook
from eagle3_gguf.kernels.variants import source_stamp, variants_for
from eagle3_gguf.process.ggml_hooks import precede_blas, register_backend
from eagle3_gguf.system.cpu import default_threads

LIBRARIES = Path(__file__).parent
# Our kernels multiply weights of these types.
TYPES: tuple[IntEnum, ...] = tuple(
    TensorType[name] if name in TensorType.__members__ else NewerType[name]
    for name in re.findall(r"ROW\(\w+, +GG_TYPE_(\w+)", (LIBRARIES / "src/formats.h").read_text("utf-8"))
)
KV_TYPES = frozenset({"f16", "q8_0"})  # Our attention reads a KV cache of these types.
ATTENTION_CHUNK = 128  # in KV cells. A token's result is the same wherever it lies within its chunk.
# These are the flags of `Backend.run`, which `struct e3_selection` explains.
ONLY_CACHES, SHARES_THREADS = 1, 2

# These ggml functions are handed to the backend, in the order of `struct gg_functions`.
_FUNCTIONS = (
    "backend_buffer_init",
    "get_type_traits",
    "graph_plan",
    "graph_compute",
    "threadpool_new",
    "threadpool_free",
)
_LIKELIEST = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_void_p, c_int, c_void_p, c_void_p)


class UnavailableError(Exception):
    """Our kernels cannot be used, so llama.cpp's own must be. The message says why."""


def _not_built() -> UnavailableError:
    # Visual Studio's compiler builds llama.cpp, but not our kernels.
    remedy = "put MinGW-w64's gcc on the PATH" if platform.system() == "Windows" else "install a C compiler"
    if ((checkout := LIBRARIES.parent.parent) / "llama-only.cmake").exists():
        # Python prefers the current folder to an installed copy, and `pip install .` compiles only that.
        return UnavailableError(
            f"ours were not compiled in {checkout}, which Python imports in place of any installed copy; "
            f"run `pip install -e .` there, and if that does not help, {remedy} first"
        )
    return UnavailableError(f"ours were not compiled; {remedy} and reinstall eagle3-gguf")


def _open(name: str) -> ctypes.CDLL | None:
    """Loads one compiled library, or returns None if it was not built.

    ggml keeps pointers into these libraries for good, which is safe because ctypes never unloads one.
    """
    path = next(LIBRARIES.glob(f"_{name}.*"), None)
    if path is None:
        return None
    try:
        library = ctypes.CDLL(str(path))
        stamp = c_uint32.in_dll(library, "e3_stamp").value
    except (OSError, ValueError) as error:
        raise UnavailableError(f"ours do not load ({error}); reinstall eagle3-gguf") from error
    if stamp != source_stamp(LIBRARIES / "src"):
        raise UnavailableError(f"{path.name} was built from other sources; reinstall eagle3-gguf")
    return library


def open_backend_library() -> ctypes.CDLL:
    """Loads the library that holds the backend and the native hooks, or raises `UnavailableError`."""
    if (library := _open("backend")) is None:
        raise _not_built()
    return library


class Backend:
    """The ggml backend, with the kernels of every instruction set that this CPU can run.

    The process needs only one. Once registered it stays registered, and does nothing unless it is selected.
    """

    def __init__(self) -> None:
        library = open_backend_library()
        if (ours := library.e3_api_version()) != (theirs := bindings.backend_api_version()):
            raise UnavailableError(
                f"ours need version {ours} of ggml's backend interface, and llama.cpp has {theirs}"
            )
        library.e3_cpu_runs.restype = c_bool
        names = [name for name in variants_for(platform.machine()) if library.e3_cpu_runs(name.encode())]
        if not names:
            raise UnavailableError("ours need AVX2 or ARM's dot product instructions, which this CPU lacks")
        self.variants = {
            name: Kernels(
                self,
                name,
                ctypes.addressof(c_void_p.in_dll(variant, "e3_kernels")),
                _LIKELIEST(("e3_likeliest", variant)),
            )
            for name in names
            if (variant := _open(name))
        }
        if not self.variants:
            raise _not_built()

        self.select = ctypes.CFUNCTYPE(None, c_void_p, c_uint64, c_bool, c_bool)(("e3_select", library))
        self.run = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p, c_void_p, c_void_p)(
            ("e3_run", library)
        )
        self.compute = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p)(("e3_compute", library))
        for kind in CODEBOOK_TYPES:
            library.e3_set_codebook(int(kind), c_void_p(codebook(kind).ctypes.data))
        connect = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_int)(("e3_connect", library))
        functions = (c_void_p * len(_FUNCTIONS))(*map(bindings.address, _FUNCTIONS))
        registry = connect(functions, bindings.cpu_device(), default_threads())
        register_backend(registry)
        if blas := bindings.call("backend_dev_by_name", b"BLAS"):
            precede_blas(library, blas)
        self.device: int = bindings.call("backend_reg_dev_get", registry, 0)


@dataclass(frozen=True)
class Kernels:
    """The kernels for one instruction set. Selecting them affects only the calling thread."""

    backend: Backend
    name: str
    table: int  # the address of their `struct e3_kernels`
    likeliest: Callable[..., None] = field(compare=False)  # the top-k function of `src/guesses.c`

    @contextmanager
    def selected(
        self, *, loading: Iterable[int] = (), tied_embedding: bool = False, mapped: bool = False
    ) -> Iterator[None]:
        """Selects these kernels around a call that builds or runs a graph, or that loads a model.

        For a load, `loading` names the weight types to pack, and `tied_embedding` says that the embedding is
        also the head. `mapped` says that the weights come from a mapped file, whose pages are then released.
        """
        try:
            self.backend.select(self.table, sum(1 << kind for kind in loading), tied_embedding, mapped)
            yield
        finally:
            self.backend.select(None, 0, False, False)

    def weights_type(self) -> int:
        """Returns the ggml buffer type that holds packed weights."""
        with self.selected(loading=TYPES):
            return int(bindings.call("backend_dev_buffer_type", self.backend.device))
