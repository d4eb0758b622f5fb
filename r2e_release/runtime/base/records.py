"""Frozen dataclasses to and from JSON, and the keys that are made from them.

Fields may be JSON scalars, `Path`, `Literal`, `Optional`, `tuple[T, ...]`, `Mapping[str, T]` or records.
Records under `runtime` spell `Optional[T]`, because Python 3.9 cannot evaluate `T | None`.
Unknown keys are ignored and missing ones take the default, so adding a field with a default breaks no file.
It changes no key either, so its default must stand for what happened without the field, and never change.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from r2e_release.runtime.base.key_fields import ALWAYS_KEYED

T = TypeVar("T")

_JSON_TYPES: dict[Any, Any] = {tuple: list, float: (int, float), Path: str, Any: object}


def dump(value: Any) -> Any:
    """`value` as plain JSON data."""
    return _dump(value, _all_fields)


def load(kind: type[T], data: Any, *, strict: bool = False) -> T:
    """The record of type `kind` that `dump` turned into `data`.

    With `strict`, an unknown key or a value of another type raises `TypeError`.
    """
    return typing.cast(T, _load(kind, data, strict))


def key_of(*values: Any) -> str:
    """A SHA-256 that changes exactly when one of `values` does, and not when a record gains a default."""
    text = json.dumps(_dump(values, _keyed_fields), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _dump(value: Any, fields_of: Callable[[Any], Mapping[str, Any]]) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [_dump(item, fields_of) for item in value]
    if _field_names(value.__class__) is not None:
        value = fields_of(value)
    if isinstance(value, (dict, Mapping)):
        return {key: _dump(item, fields_of) for key, item in value.items()}
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"cannot store a {type(value).__name__}")


def _all_fields(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _field_names(record.__class__) or ()}


@functools.cache
def _field_names(kind: type) -> tuple[str, ...] | None:
    return tuple(it.name for it in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else None


def _keyed_fields(record: Any) -> dict[str, Any]:
    fields = _all_fields(record)
    for name, default in _unkeyed_defaults(record.__class__).items():
        if dump(fields[name]) == default:
            del fields[name]
    return fields


@functools.cache
def _unkeyed_defaults(kind: type) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(kind):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (
            default is not dataclasses.MISSING
            and field.name not in ALWAYS_KEYED.get(kind.__name__, "").split()
        ):
            defaults[field.name] = dump(default)
    return defaults


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _load(kind: Any, data: Any, strict: bool) -> Any:
    if strict and not _fits(kind, data):
        raise TypeError(f"this is no {kind}: {data!r:.80}")
    if data is None:
        return None
    if kind is Path:
        return Path(data)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        types = _field_types(kind)
        return kind(
            **{name: _load(types[name], item, strict) for name, item in data.items() if name in types}
        )
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        return tuple(_load(arguments[0], item, strict) for item in data)
    if origin in (dict, Mapping):
        return {key: _load(arguments[1], item, strict) for key, item in data.items()}
    if type(None) in arguments and len(arguments) == 2:
        return _load(next(a for a in arguments if a is not type(None)), data, strict)
    return data


def _fits(kind: Any, data: Any) -> bool:
    """Looks at `data` itself, and not at what it holds."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return isinstance(data, dict) and data.keys() <= _field_types(kind).keys()
    if origin is typing.Literal:
        return data in arguments
    if type(None) in arguments:
        return True
    return isinstance(data, _JSON_TYPES.get(origin or kind, origin or kind))
