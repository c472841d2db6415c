"""Stands in for the functions and classes of torch that a pickled state dict names."""

import math
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from eagle3_convert.readers.pickles import ForbiddenObjectError, read_pickle
from eagle3_convert.readers.stored import item_size

_MAX_AXES = 16
_MAX_REPEATED = 1 << 24  # A view that repeats its storage's values, as `expand` makes, may have this many.

# This maps safetensors' name for a type to torch's, and to its storage class if it has one.
_TYPES = {
    "F64": ("float64", "DoubleStorage"),
    "F32": ("float32", "FloatStorage"),
    "F16": ("float16", "HalfStorage"),
    "BF16": ("bfloat16", "BFloat16Storage"),
    "F8_E4M3": ("float8_e4m3fn",),
    "F8_E5M2": ("float8_e5m2",),
    "F8_E8M0": ("float8_e8m0fnu",),
    "I64": ("int64", "LongStorage"),
    "I32": ("int32", "IntStorage"),
    "I16": ("int16", "ShortStorage"),
    "I8": ("int8", "CharStorage"),
    "U8": ("uint8", "ByteStorage"),
    "BOOL": ("bool", "BoolStorage"),
}


@dataclass(frozen=True)
class _Type:
    """Stands in for a dtype or a storage class."""

    name: str


@dataclass(frozen=True)
class Storage:
    """A run of values that is saved outside the pickle. Several tensors may share one."""

    key: str
    type: str
    length: int  # in values

    @property
    def bytes(self) -> int:
        return self.length * item_size(self.type)


@dataclass(frozen=True)
class TensorView:
    """A pickled tensor, which lies wholly within its storage. Its offset and strides count values."""

    storage: Storage
    type: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_torch_pickle(stream: BytesIO) -> tuple[Any, dict[str, Storage]]:
    """Returns the next pickled value, with a `TensorView` for each tensor, and its storages by key."""
    storages: dict[str, Storage] = {}

    def load_storage(reference: Any) -> Storage:
        match reference:
            case ("storage", _Type(kind), str(key), _, int(length), *rest) if rest in ([], [None]):
                storage = storages.setdefault(key, Storage(key, kind, length))
                if length >= 0 and storage == Storage(key, kind, length):
                    return storage
        raise ValueError("a storage is described wrongly")

    return read_pickle(stream, _STAND_INS, load_storage), storages


def _view(storage: Any, kind: Any, offset: Any, shape: Any, strides: Any, flags: Any) -> TensorView:
    if flags:
        raise ForbiddenObjectError("a tensor that is flagged as negated or conjugated")
    if not (
        isinstance(storage, Storage)
        and isinstance(kind, _Type)
        and isinstance(shape, tuple)
        and isinstance(strides, tuple)
        and len(shape) == len(strides) <= _MAX_AXES
        and all(type(number) is int and 0 <= number < 1 << 48 for number in (offset, *shape, *strides))
    ):
        raise ValueError("a tensor is described wrongly")
    length = storage.bytes // item_size(kind.name)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last >= length and 0 not in shape) or math.prod(filter(None, shape)) > max(length, _MAX_REPEATED):
        raise ValueError("a tensor is larger than its storage")
    return TensorView(storage, kind.name, offset, shape, strides)


# In these two, the unused arguments are `requires_grad` and the backward hooks.
def _tensor_v2(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any = None, _hooks: Any = None,
    flags: Any = None,
) -> TensorView:  # fmt: skip
    return _view(storage, _Type(storage.type), offset, shape, strides, flags)


def _tensor_v3(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, kind: Any, flags: Any = None
) -> TensorView:
    return _view(storage, kind, offset, shape, strides, flags)


def _wrapped_tensor(tensor: Any, _first: Any, _second: Any, _third: Any = None) -> Any:
    """Stands in for the functions that make a tensor a parameter or move it to a device."""
    return tensor


def _tensor_with_attributes(rebuild: Any, _class: Any, arguments: Any, _attributes: Any) -> Any:
    if rebuild is _tensor_with_attributes:
        raise ValueError("a tensor is described wrongly")
    return rebuild(*arguments)


_STAND_INS: dict[str, Any] = {
    "collections.OrderedDict": lambda: {},
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _wrapped_tensor,
    "torch._utils._rebuild_parameter_with_state": _wrapped_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _wrapped_tensor,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch.Tensor": None,
    "torch.storage.UntypedStorage": _Type("U8"),
    **{f"torch.{name}": _Type(kind) for kind, names in _TYPES.items() for name in names},
}
