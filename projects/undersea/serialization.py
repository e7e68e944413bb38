"""Explicit serialized names for dataclass fields, so that renaming a field changes no file."""

from collections.abc import Mapping
from dataclasses import field, fields
from typing import Any, TypeVar

Instance = TypeVar("Instance")

_NAME_KEY = "stored_as"
_OMITTED_KEY = "not_stored"


def stored_as(name: str, **options: Any) -> Any:
    """Declare a field that is serialized as ``name``. ``options`` go to ``dataclasses.field``."""
    return field(metadata={_NAME_KEY: name}, **options)


def not_stored(**options: Any) -> Any:
    """Declare a field that is omitted from the serialized form, comparisons and ``repr``."""
    return field(compare=False, repr=False, metadata={_OMITTED_KEY: True}, **options)


def get_stored_names(cls: type) -> dict[str, str]:
    """Return the attribute name for each serialized name of a dataclass, in field order."""
    attributes: dict[str, str] = {}
    for member in fields(cls):
        if _OMITTED_KEY in member.metadata:
            continue
        name = member.metadata.get(_NAME_KEY)
        if name is None or name in attributes:
            raise TypeError(
                f"{cls.__name__}.{member.name} needs a unique serialized name: use stored_as()"
            )
        attributes[name] = member.name
    return attributes


def to_stored(instance: Any) -> dict[str, Any]:
    """Return the values of a dataclass by serialized name. They are not copied or converted."""
    names = get_stored_names(type(instance))
    return {name: getattr(instance, attribute) for name, attribute in names.items()}


def from_stored(cls: type[Instance], mapping: Mapping[str, Any]) -> Instance:
    """Build a dataclass from values by serialized name. A missing key takes its field's default.

    Raises:
        ValueError: if ``mapping`` has a key that names no field.
        TypeError: if it lacks the key of a field that has no default.
    """
    names = get_stored_names(cls)
    if unknown := [key for key in mapping if key not in names]:
        raise ValueError(f"unknown keys {unknown}: expected only {list(names)}")
    return cls(**{names[key]: value for key, value in mapping.items()})
