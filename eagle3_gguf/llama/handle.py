"""Frees llama.cpp's objects in a safe order."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from eagle3_convert.errors import Eagle3Error
from eagle3_gguf.process.forks import is_refused_child
from eagle3_gguf.process.llama_log import logging_call

_Self = TypeVar("_Self", bound="Handle")


class _Allocation:
    """A pointer and its borrowers, kept apart from the handle so that garbage collection keeps the order."""

    def __init__(self, pointer: Any, free: Callable[[Any], None], owners: Sequence["_Allocation"]) -> None:
        self.pointer = pointer
        self._free = free
        self._owners = owners
        self._borrowers: list[_Allocation] = []
        for owner in owners:
            owner._borrowers.append(self)

    def release(self) -> None:
        while self._borrowers:
            self._borrowers[-1].release()
        pointer, self.pointer = self.pointer, None
        if pointer is not None:
            for owner in self._owners:
                owner._borrowers.remove(self)
            if not is_refused_child():  # It could hang, or free its parent's memory on a device.
                with logging_call():
                    self._free(pointer)


class Handle:
    """Owns a native object. Closing it first closes every handle that points into it."""

    def __init__(self, pointer: Any, free: Callable[[Any], None], borrows: Sequence["Handle"] = ()) -> None:
        self._borrows = borrows  # This keeps them from being collected.
        self._allocation: _Allocation = _Allocation(pointer, free, [owner._allocation for owner in borrows])
        weakref.finalize(self, self._allocation.release)

    @property
    def closed(self) -> bool:
        return self._allocation.pointer is None

    @property
    def pointer(self) -> Any:
        pointer = self._allocation.pointer
        if pointer is None:
            raise Eagle3Error(f"This {type(self).__name__} is closed. Open a new one.")
        return pointer

    def close(self) -> None:
        self._allocation.release()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
