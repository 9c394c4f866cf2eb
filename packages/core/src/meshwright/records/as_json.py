"""Records as JSON. What JSON has no exact form for is an object with one key, its tag."""

import base64
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import fields
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from meshwright.arrays import dtype_name, framework_of, is_array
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
    def each(items: Any) -> list[Any]:
        return [_encode(item, f"{path}.{number}") for number, item in enumerate(items)]

    if is_array(x):
        return {"array": _describe(x, path)}
    if x is None or type(x) in (bool, int, str):
        return x
    if type(x) is float:
        return x if math.isfinite(x) else {"float": repr(x)}
    if type(x) is list:
        return each(x)
    if type(x) in _COLLECTIONS.values():
        return {type(x).__name__: each(x)}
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
        return _find(Enum, content[0])(_decode(content[1]))
    if tag == "record":
        kind = _find(Record, content[0])
        values = content[1]
        if odd := values.keys() ^ {field.name for field in fields(kind)}:
            raise UsageError(f"{kind.__name__} and its JSON differ in the field {min(odd)}. Define it as it was then.")
        return assemble(kind, {name: _decode(value) for name, value in values.items()})
    readers: dict[str, Any] = {"float": float, "path": Path, "bytes": base64.b64decode, "array": _array}
    return readers[tag](content)


def _address(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find(base: type, address: str) -> Any:
    """The last one defined, as when a notebook's cell has run twice."""

    def below(kind: Any) -> Iterator[type]:
        for each in kind.__subclasses__():
            yield from (each, *below(each))

    if not (found := [kind for kind in below(base) if _address(kind) == address]):
        raise UsageError(f"This JSON names the class {address}, which is not defined. Import it first.")
    return found[-1]


def _describe(x: Any, path: str) -> dict[str, Any]:
    kind = "scalar" if isinstance(x, np.generic) else framework_of(x)
    about: dict[str, Any] = {"kind": kind}
    if kind == "jax" and dtype_name(x).startswith("key<"):
        random = sys.modules["jax"].random
        about["key"], x = str(random.key_impl(x)), random.key_data(x)
    value = import_module("meshwright.modules.torch").to_numpy(x) if kind == "torch" else np.asarray(x)
    if value.dtype.kind in "OSU" or value.dtype.names:
        raise UsageError(f"{path} holds {value.dtype}, and no numbers. Make it a list.")
    data = base64.b64encode(value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()).decode()
    return about | {"dtype": value.dtype.name, "shape": value.shape, "data": data}


def _array(about: dict[str, Any]) -> Any:
    dtype = np.dtype(getattr(ml_dtypes, about["dtype"], about["dtype"]))
    value = np.frombuffer(base64.b64decode(about["data"]), dtype).reshape(about["shape"]).copy()
    if about["kind"] == "torch":
        return import_module("meshwright.modules.torch").from_numpy(value, "cpu")
    if about["kind"] == "jax":
        jax = import_module("jax")
        if (array := jax.numpy.asarray(value)).dtype != dtype:
            raise UsageError(f"This JSON has {dtype} values, which JAX keeps only in its 64-bit mode. Switch that on.")
        return jax.random.wrap_key_data(array, impl=about["key"]) if "key" in about else array
    return value[()] if about["kind"] == "scalar" else value
