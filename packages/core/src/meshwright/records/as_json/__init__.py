"""Records as JSON. What JSON has no exact form for is an object with one key, its tag."""

import base64
import json
import math
from collections.abc import Iterator
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from meshwright.arrays import framework_of, is_array
from meshwright.errors import UsageError, summary
from meshwright.records import Record, assemble

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def dumps(record: Record) -> str:
    return json.dumps(_encode(record, type(record).__name__), allow_nan=False)


def loads(text: str | bytes) -> Any:
    try:
        return _decode(json.loads(text))
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"This is not what to_json writes ({summary(error)}).") from None


def _encode(x: Any, path: str) -> Any:
    def encode_items(items: Any) -> list[Any]:
        return [_encode(item, f"{path}.{number}") for number, item in enumerate(items)]

    if is_array(x):
        return {"array": _encode_array(x, path)}
    if x is None or type(x) in (bool, int, str):
        return x
    if type(x) is float:
        return x if math.isfinite(x) else {"float": repr(x)}
    if type(x) is list:
        return encode_items(x)
    if type(x) in _COLLECTIONS.values():
        return {type(x).__name__: encode_items(x)}
    if type(x) is dict:
        return {"dict": [[_encode(key, path), _encode(item, f"{path}.{key}")] for key, item in x.items()]}
    if type(x) is bytes:
        return {"bytes": base64.b64encode(x).decode()}
    if isinstance(x, Path):
        return {"path": str(x)}
    if isinstance(x, Enum):
        return {"enum": [_address(type(x)), _encode(x.value, path)]}
    if isinstance(x, Record):
        record: Any = x
        values = {field.name: _encode(getattr(x, field.name), f"{path}.{field.name}") for field in fields(record)}
        return {"record": [_address(type(x)), values]}
    raise UsageError(
        f"{path} is a {type(x).__name__}, which would not come back from JSON. Make it a Record, or a dict."
    )


def _decode(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_decode, node))
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](_decode(content))
    if tag == "dict":
        return dict(_decode(content))
    if tag == "enum":
        return _find_class(Enum, content[0])(_decode(content[1]))
    if tag == "record":
        kind = _find_class(Record, content[0])
        values = content[1]
        if differing := values.keys() ^ {field.name for field in fields(kind)}:
            raise UsageError(
                f"{kind.__name__} and its JSON differ in the field {min(differing)}. Define it as it was then."
            )
        return assemble(kind, {name: _decode(value) for name, value in values.items()})
    readers: dict[str, Any] = {"float": float, "path": Path, "bytes": base64.b64decode, "array": _decode_array}
    return readers[tag](content)


def _address(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(base: type, address: str) -> Any:
    """The last one defined, as when a notebook's cell has run twice."""
    matches = [kind for kind in _all_subclasses(base) if _address(kind) == address]
    if not matches:
        raise UsageError(f"This JSON names the class {address}, which is not defined. Import it first.")
    return matches[-1]


def _all_subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _all_subclasses(subclass)


def _encode_array(x: Any, path: str) -> dict[str, Any]:
    kind = "scalar" if isinstance(x, np.generic) else framework_of(x)
    encoded: dict[str, Any] = {"kind": kind}
    if kind == "torch":
        import meshwright.modules.torch as for_torch

        value = for_torch.to_numpy(x)
    elif kind == "jax":
        import meshwright.records.as_json.jax as for_jax

        value, key_impl = for_jax.to_numpy(x)
        if key_impl is not None:
            encoded["key"] = key_impl
    else:
        value = np.asarray(x)
    if value.dtype.kind in "OSU" or value.dtype.names:
        raise UsageError(f"{path} holds {value.dtype}, and no numbers. Make it a list.")
    little_endian = value.astype(value.dtype.newbyteorder("<"), copy=False)
    data = base64.b64encode(little_endian.tobytes()).decode()
    return encoded | {"dtype": value.dtype.name, "shape": value.shape, "data": data}


def _decode_array(encoded: dict[str, Any]) -> Any:
    dtype = np.dtype(getattr(ml_dtypes, encoded["dtype"], encoded["dtype"]))
    value = np.frombuffer(base64.b64decode(encoded["data"]), dtype).reshape(encoded["shape"]).copy()
    if encoded["kind"] == "torch":
        import meshwright.modules.torch as for_torch

        return for_torch.from_numpy(value, "cpu")
    if encoded["kind"] == "jax":
        import meshwright.records.as_json.jax as for_jax

        return for_jax.from_numpy(value, encoded.get("key"))
    return value[()] if encoded["kind"] == "scalar" else value
