"""Create a run's validation split, and restore it from the run's settings."""

from pathlib import Path

from ..errors import InputError
from ..fileio.directories import SETTINGS_FILE
from ..labels import LabelledData, select_validation_records, split_validation_set
from ..labels.training_hashes import RecordPredicate, create_hash_predicate
from ..model_zoo.bundled import WEIGHTS_FILE
from .initial_model import InitialModel
from .run_settings import RunSettings


def ensure_validation_split(data: LabelledData, initial_model: InitialModel, seed: int) -> bool:
    """Give ``data`` a validation split without training images of ``initial_model``.

    Returns:
        Whether the split was generated, because ``data`` had none.
    """
    data.rename_single_split()
    if not any(map(data.get_labels, data.splits.get("train", ()))):
        raise InputError(f"{data.source} has no labelled image to train on")
    is_training_image = create_hash_predicate(initial_model.training_hashes)
    if count := move_training_images(data, is_training_image):
        print(f"The model was trained on {count} images of val, so they are moved to train.")
    if "val" in data.splits:
        if not any(map(data.get_labels, data.splits["val"])):
            raise InputError(f"{data.source} has no labelled object in val to evaluate on")
        return False
    # A model file of format 2 has no training hashes, but its run directory may have the split.
    previous_settings = (
        None
        if initial_model.training_hashes or not initial_model.weights
        else find_run_settings(initial_model.weights.source)
    )
    if previous_settings and restore_validation_split(data, previous_settings):
        print("There is no validation split, so that of the model's own run is used.")
        return True
    if (
        initial_model.weights
        and initial_model.weights.source != WEIGHTS_FILE
        and not initial_model.training_hashes
    ):
        print("If the model was trained on these images before, its scores will be too high.")
    selected, method = select_validation_records(data, seed, is_training_image)
    split_validation_set(data, {record["checksum"] for record in selected})
    print(f"There is no validation split, so {len(selected)} images are set aside {method}.")
    return True


def move_training_images(data: LabelledData, is_training_image: RecordPredicate) -> int:
    """Move validation images that the model was trained on to train, and return their count."""
    records = data.splits.get("val", [])
    if training_records := list(filter(is_training_image, records)):
        data.splits["train"] = [*data.splits.get("train", ()), *training_records]
        data.splits["val"] = [record for record in records if not is_training_image(record)]
        data.drop_empty_splits()
    return len(training_records)


def find_run_settings(weights: str | Path) -> RunSettings | None:
    """Return the settings of the run whose directory contains ``weights``, if there is one."""
    path = Path(weights).with_name(SETTINGS_FILE)
    return RunSettings.load(path) if path.is_file() else None


def restore_validation_split(data: LabelledData, settings: RunSettings) -> bool:
    """Give ``data`` the validation split of a run, and return whether most of it was found."""
    expected = set(settings.validation_checksums.values())
    has_validation_split = "val" in data.splits and len(data.splits) > 1
    if settings.has_generated_split and not has_validation_split:
        available = {record["checksum"] for records in data.splits.values() for record in records}
        if 2 * len(expected & available) > len(expected):
            split_validation_set(data, expected)
    found_count = len(expected & {record["checksum"] for record in data.splits.get("val", ())})
    if 0 < found_count < len(expected):
        print(f"Only {found_count} of the {len(expected)} validation images of the run were found.")
    return 2 * found_count > len(expected)
