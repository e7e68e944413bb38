"""Register data sets in Detectron2's catalog, and load them from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, Metadata, MetadataCatalog

from ..errors import InputError
from ..labels.formats.coco import read_coco
from ..labels.records import Record

_LOADED_KEYS = "thing_classes", "thing_dataset_id_to_contiguous_id", "json_file", "image_root"

_record_loader = ContextVar("record_loader", default=DatasetCatalog.get)


class LazyMetadata(Metadata):
    """Metadata that loads its data set on the first access to a value from the label file.

    Without the data, ``thing_classes`` is the attribute ``published_classes``, if that is set.
    """

    def __getattr__(self, key: str) -> Any:
        values = vars(self)
        if key in _LOADED_KEYS and "thing_classes" not in values:
            try:
                DatasetCatalog.get(self.name)
            except FileNotFoundError as error:
                if key == "thing_classes" and "published_classes" in values:
                    return list(values["published_classes"])
                raise AttributeError(f"{self.name} has no {key}, because {error}") from error
        return values[key] if key in values else super().__getattr__(key)


def register_coco(
    name: str, json_file: str | Path, image_root: str | Path, *, validation: bool = False
) -> None:
    """Register a COCO file as the data set ``name``. It is read on first use.

    Args:
        validation: this split is not the test set, so training may select its best model on it.
    """
    load = partial(load_coco, name, Path(json_file), Path(image_root))
    register_records(name, load, validation=validation, evaluator_type="coco")
    MetadataCatalog[name] = LazyMetadata(**MetadataCatalog.get(name).as_dict())


def register_records(
    name: str, load: Callable[[], list[Record]], *, validation: bool, **metadata: Any
) -> None:
    """Register a data set, replacing any that this project has registered under ``name``."""
    if "validation" in MetadataCatalog.get(name).as_dict() and name in DatasetCatalog:
        DatasetCatalog.remove(name)  # a config that registers its data may be loaded again
    DatasetCatalog.register(name, load)
    update_metadata(name, validation=validation, **metadata)


def load_coco(name: str, json_file: Path, image_root: Path) -> list[Record]:
    """Read a COCO file, and store its classes in the metadata of ``name``."""
    records, categories = read_coco(json_file, image_root)
    update_metadata(
        name,
        json_file=str(json_file),
        image_root=str(image_root),
        thing_classes=list(categories.values()),
        thing_dataset_id_to_contiguous_id={key: label for label, key in enumerate(categories)},
    )
    return records


def update_metadata(name: str, **values: Any) -> None:
    # Metadata rejects a changed value, but a data set may move or be corrected between loads.
    vars(MetadataCatalog.get(name)).update(values)


@contextmanager
def cache_records() -> Iterator[None]:
    """Read each data set only once in this context. ``${steps:N}`` loads it on every access."""
    token = _record_loader.set(cache(DatasetCatalog.get))
    try:
        yield
    finally:
        _record_loader.reset(token)


def load_dataset(names: str | Sequence[str], filter_empty: bool = False) -> list[Record]:
    """Return the records of one or more registered data sets, which must have the same classes.

    Args:
        filter_empty: exclude the images that have no annotation except crowd regions.
    """
    names = [names] if isinstance(names, str) else list(names)
    records = [record for name in names for record in _load_records(name)]
    if len({tuple(_get_classes(name)) for name in names}) > 1:
        raise InputError(f"the data sets {', '.join(names)} differ in their classes or their order")
    if filter_empty:
        records = [
            record
            for record in records
            if any(not item.get("iscrowd") for item in record.get("annotations", ()))
        ]
    if not records:
        raise InputError(
            f"the data set {', '.join(names)} has no image{' with an object' * filter_empty}"
        )
    missing = [record["file_name"] for record in records if not Path(record["file_name"]).is_file()]
    if missing:
        raise FileNotFoundError(
            f"{len(missing)} of the {len(records)} images of {', '.join(names)} are missing, "
            f"such as {missing[0]}"
        )
    return records


def class_names(names: str | Sequence[str]) -> list[str]:
    """Return the class names of a data set, in the order of their labels."""
    return load_class_ids_and_names(names)[1]


def load_class_ids_and_names(names: str | Sequence[str]) -> tuple[list[int], list[str]]:
    """Return the ids and the names of a data set's classes. By default, the ids start at 1."""
    name = names if isinstance(names, str) else names[0]
    _load_records(name)
    labels = MetadataCatalog.get(name).get("thing_dataset_id_to_contiguous_id", {})
    classes = _get_classes(name)
    has_ids = len(labels) == len(classes)
    return sorted(labels, key=labels.get) if has_ids else [*range(1, len(classes) + 1)], classes


def _load_records(name: str) -> list[Record]:
    if name not in DatasetCatalog:
        names = [key for key in DatasetCatalog if hasattr(MetadataCatalog.get(key), "validation")]
        raise InputError(f"no data set is named {name!r}; the names are {', '.join(names)}")
    return _record_loader.get()(name)


def _get_classes(name: str) -> list[str]:
    metadata = MetadataCatalog.get(name)
    things, stuff = metadata.get("thing_classes"), metadata.get("stuff_classes")
    is_semantic = metadata.get("evaluator_type", "").endswith("sem_seg")
    return list((stuff or things if is_semantic else things or stuff) or ())
