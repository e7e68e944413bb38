"""A model's metadata, which model files, ONNX files and surveys store. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..media.transforms import ResizeSettings
from ..serialization import not_stored, stored_as


@dataclass(frozen=True)
class ModelInfo:
    """The classes, outputs and settings of a model.

    ``to_stored`` returns what surveys and ONNX files store. A model file's header is converted
    by ``checkpoint.header``. It lacks the fields that describe the outputs, which ``load_model``
    sets, and ``name`` and ``digest``, which ``describe_model`` sets.

    Attributes:
        name, digest: of the model's file.
        classes: names by label: ``class_names``, the class map's other classes, then species.
        class_ids: by label, the ids in the training data, followed by unused ids.
        object_classes: how many of the first ``classes`` are detected as instances.
        cover_classes: the labels that are not individuals, such as reefs. They have no count.
        has_masks: whether instances have masks, and not only boxes.
        has_class_map: whether the model classifies every pixel.
        short_side: pixels to which an image is resized.
        capacity: about how many instances the model can detect in one view.
        species: the label of each output of the species head. The last is the label of fish.
        count_thresholds, maxn_thresholds: by label, if they were fitted. A model file has them on
            the scale of its weights' scores. A detector shifts its scores so that the first are
            0.5, and has the second only if they differ. An older survey may store other values.
        lost_class_map: whether fine-tuning removed the class map. The model then has no cover,
            since its masks' area is not comparable with the cover of the initial model.
        annotation_area: what its training points spanned: see ``AnnotationArea``. It is empty if
            that was the whole image, or if the model was not trained on points.
        source_short_side: the median short side of its training images in pixels, if it was
            fine-tuned for cover, or else 0. A mosaic is split into tiles of that size.
        point_image_hashes: the perceptual hashes of the images whose points it was trained on.
        architecture: see ``checkpoint.architecture``.
        preprocessing: see :func:`deserialize_sizing`.
        training_image_hashes: the concatenated short hashes of its fine-tuning images.
        perceptual_hashes: of all its training images: see ``encode_hashes``.
    """

    name: str = stored_as("name")
    digest: str = stored_as("digest")
    classes: list[str] = stored_as("classes")
    class_ids: list[int] = stored_as("class_ids")
    object_classes: int = stored_as("object_classes")
    cover_classes: list[int] = stored_as("cover_classes", default_factory=list)
    has_masks: bool = stored_as("has_masks", default=True)
    has_class_map: bool = stored_as("has_class_map", default=False)
    short_side: int = stored_as("short_side", default=384)
    capacity: int = stored_as("capacity", default=1000)
    species: list[int] = stored_as("species", default_factory=list)
    count_thresholds: list[float] = stored_as("count_thresholds", default_factory=list)
    maxn_thresholds: list[float] = stored_as("maxn_thresholds", default_factory=list)
    lost_class_map: bool = stored_as("lost_class_map", default=False)
    annotation_area: list[float] = stored_as("annotation_area", default_factory=list)
    source_short_side: int = stored_as("source_short_side", default=0)
    point_image_hashes: str = stored_as("point_image_hashes", default="")
    architecture: dict[str, Any] = not_stored(default_factory=dict)
    preprocessing: dict[str, Any] = not_stored(default_factory=dict)
    training_image_hashes: str = not_stored(default="")
    perceptual_hashes: str = not_stored(default="")

    @property
    def class_names(self) -> list[str]:
        """The classes of the training data."""
        return self.classes[: self.object_classes or None]

    @property
    def cover_class_names(self) -> list[str]:
        return [self.classes[label] for label in self.cover_classes]

    @property
    def species_names(self) -> list[str]:
        return [self.classes[label] for label in self.species[:-1]]

    @property
    def has_mask_cover(self) -> bool:
        """Whether cover is computed from the area of instance masks."""
        return self.has_masks and not (self.has_class_map or self.lost_class_map)

    @property
    def has_cover(self) -> bool:
        return self.has_mask_cover or self.has_class_map

    def is_counted(self, label: int) -> bool:
        """Return whether the instances of a class are individuals."""
        return (
            self.get_parent_label(label) < self.object_classes and label not in self.cover_classes
        )

    def get_parent_label(self, label: int) -> int:
        """Return the label of fish for the label of a species, and any other label unchanged."""
        return self.species[-1] if label in self.species else label


def serialize_sizing(sizing: ResizeSettings) -> dict[str, Any]:
    """Return the stored form of ``sizing``, whose keys are the arguments of ``InferenceMapper``."""
    return {
        "min_size": sizing.min_size,
        "max_size": sizing.max_size,
        "size_multiple": sizing.size_multiple,
        "scales": sizing.scales,
        "antialias": sizing.antialias,
    }


def deserialize_sizing(stored: Mapping[str, Any]) -> ResizeSettings:
    """Invert :func:`serialize_sizing`. Only ``min_size`` and ``max_size`` are required."""
    sizing = ResizeSettings(
        min_size=stored["min_size"],
        max_size=stored["max_size"],
        size_multiple=stored.get("size_multiple", 1),
        scales=stored.get("scales", ()),
        antialias=stored.get("antialias", False),
    )
    if unknown_keys := stored.keys() - serialize_sizing(sizing).keys():
        raise ValueError(f"preprocessing has unknown keys {sorted(unknown_keys)}")
    return sizing
