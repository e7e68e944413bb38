from dataclasses import dataclass

import pytest

from undersea.serialization import from_stored, stored_as, to_stored


@dataclass(frozen=True)
class Example:
    class_name: str = stored_as("name")
    score_threshold: float = stored_as("threshold", default=0.5)


def test_round_trip_uses_serialized_names():
    stored = to_stored(Example("fish", 0.7))
    assert stored == {"name": "fish", "threshold": 0.7}
    assert from_stored(Example, stored) == Example("fish", 0.7)


def test_from_stored_uses_default_for_missing_key():
    assert from_stored(Example, {"name": "fish"}) == Example("fish", 0.5)


def test_from_stored_rejects_unknown_key():
    with pytest.raises(ValueError, match="score_threshold"):
        from_stored(Example, {"name": "fish", "score_threshold": 0.7})


@pytest.mark.parametrize("declaration", [0, stored_as("name", default=0)])
def test_to_stored_rejects_field_without_unique_name(declaration):
    @dataclass(frozen=True)
    class Invalid(Example):
        count: int = declaration

    with pytest.raises(TypeError, match=r"Invalid\.count"):
        to_stored(Invalid("fish"))
