"""Hash a model's training images, so that evaluation can exclude them."""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np

from ..media.duplicates import compute_signature, decode_hashes, encode_hashes, has_matching_hash
from ..model_zoo.metadata import ModelInfo
from .records import Record

_HASH_LENGTH = 12  # hexadecimal digits that are kept of the hash of an image's pixels

RecordPredicate = Callable[[Record], bool]


def compute_image_hashes(image: np.ndarray) -> Record:
    """Return the keys of a record that the other functions need, for its BGR ``image``."""
    fingerprint = hashlib.sha1(image, usedforsecurity=False).digest()
    return {"fingerprint": fingerprint, "signature": compute_signature(image)}


def encode_training_hashes(records: Iterable[Record], previous_hashes: str = "") -> str:
    """Return the sorted, concatenated hashes of ``records`` and of ``previous_hashes``."""
    return "".join(sorted({*_split_hashes(previous_hashes), *map(_get_short_hash, records)}))


def create_hash_predicate(hashes: str) -> RecordPredicate:
    """Return a predicate for whether a record's hash is among the concatenated ``hashes``."""
    hash_set = _split_hashes(hashes)
    return lambda record: _get_short_hash(record) in hash_set


def encode_perceptual_hashes(records: Iterable[Record], initial_info: ModelInfo | None) -> str:
    """Return the ``perceptual_hashes`` of a model trained from ``initial_info`` on ``records``."""
    signatures = (record["signature"] for record in records)
    return encode_hashes(signatures, initial_info.perceptual_hashes if initial_info else "")


def exclude_training_images(records: Iterable[Record], model: ModelInfo) -> list[Record]:
    """Return the ``records`` that are neither training images of ``model`` nor copies of them."""
    is_training_image = create_hash_predicate(model.training_image_hashes)
    hashes = decode_hashes(model.perceptual_hashes)
    return [
        record
        for record in records
        if not (is_training_image(record) or has_matching_hash(record["signature"], hashes))
    ]


def _get_short_hash(record: Record) -> str:
    return record["fingerprint"].hex()[:_HASH_LENGTH]


def _split_hashes(hashes: str) -> set[str]:
    return {hashes[start : start + _HASH_LENGTH] for start in range(0, len(hashes), _HASH_LENGTH)}
