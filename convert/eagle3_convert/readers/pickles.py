"""Reads a pickle of plain data, with no way for it to run code.

Python's own unpickler is not used. Even with a restricted `find_class`, a few damaged bytes can make it
allocate gigabytes or overflow the C stack. `pickletools` parses the instructions, and this carries out the
few that build lists, tuples and dictionaries.
"""

import pickletools
from collections.abc import Callable, Mapping
from io import BytesIO
from typing import Any

MAX_INSTRUCTIONS = 2_000_000  # A tensor takes about 35.

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class ForbiddenObjectError(Exception):
    """A pickle asks for a class or function that is not allowed. The argument is its name."""


class PickleTooLongError(Exception):
    """A pickle has more than `MAX_INSTRUCTIONS` instructions."""


def read_pickle(stream: BytesIO, allowed: Mapping[str, Any], load_reference: Callable[[Any], Any]) -> Any:
    """Returns the next pickled value in `stream`, or raises `ValueError` if it is damaged.

    `allowed` maps each dotted name that the pickle may use to what stands in for it. `load_reference` turns a
    persistent id into a value. The attributes of objects are dropped.
    """
    machine = _Machine(allowed, load_reference)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count == MAX_INSTRUCTIONS:
                raise PickleTooLongError
            machine.execute(opcode.name, argument)
        (value,) = machine.stack
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("the pickle's instructions do not fit together") from error
    return value


class _Machine:
    """The stack and the memo on which a pickle's instructions act."""

    def __init__(self, allowed: Mapping[str, Any], load_reference: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._allowed, self._load_reference = allowed, load_reference

    def execute(self, instruction: str, argument: Any) -> None:
        stack = self.stack
        match instruction:
            case _ if instruction in _LITERALS:
                stack.append(argument)
            case _ if instruction in _CONSTANTS:
                stack.append(_CONSTANTS[instruction])
            case _ if instruction in _TUPLE_SIZES:
                stack.append(tuple(self._pop(_TUPLE_SIZES[instruction])))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._pop_marked()))
            case "EMPTY_LIST":
                stack.append([])
            case "APPEND" | "APPENDS":
                items = self._pop(1) if instruction == "APPEND" else self._pop_marked()
                stack[-1].extend(items)
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if instruction == "SETITEM" else self._pop_marked()
                # Hashing a deeply nested tuple would overflow the C stack.
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise ValueError("a dictionary's key is neither text nor a number")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(argument.split(" ") if instruction == "GLOBAL" else self._pop(2))
                if name not in self._allowed:
                    raise ForbiddenObjectError(name)
                stack.append(self._allowed[name])
            case "REDUCE":
                function, arguments = self._pop(2)  # Only what `allowed` supplies can be called.
                stack.append(function(*arguments))
            case "BINPERSID":
                stack.append(self._load_reference(stack.pop()))
            case "BUILD":
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"the pickle has the instruction {instruction}, which tensors do not need")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())
