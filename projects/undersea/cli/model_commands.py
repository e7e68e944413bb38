"""The subcommands that need torch and Detectron2."""

from pathlib import Path
from typing import Any

from ..errors import InputError, require_modules

_DEMO_SCENE_COUNTS = {"train": 200, "val": 24}


def run_train(**options: Any) -> None:
    from ..finetune import fine_tune

    fine_tune(**options)


def run_evaluate(**options: Any) -> None:
    from ..finetune import evaluate

    evaluate(**options)


def run_convert(checkpoint: Path, output: Path, config: str | None = None) -> None:
    from ..checkpoint import load_model, save_model

    if output.exists():
        raise InputError(f"{output} exists already: delete it, or choose another path")
    model, description = load_model(checkpoint, config)
    save_model(model, description, output)
    print(f"Wrote {output}, with the classes {', '.join(description.class_names)}")


def run_export(weights: Path, output: Path, config: str | None = None) -> None:
    require_modules("exporting", "onnx", "onnxscript")
    from ..export import export_model

    print("Exporting, which takes a minute or two.", flush=True)
    summary = export_model(weights, output, config)
    print(f"Wrote {output}: {output.stat().st_size / 1e6:.0f} MB. {summary}")


def run_demo(output: Path | None = None, steps: int | None = None) -> None:
    """Train, evaluate and run a survey on synthetic scenes, without any download."""
    from ..config.loading import load_config
    from ..data import register_coco
    from ..data.synthetic import write_synthetic_split
    from ..engine import train
    from ..fileio.directories import select_output_directory
    from ..survey import predict

    output = select_output_directory(output, "output/demo")
    data_directory = output / "synthetic_data"
    print(f"Generating synthetic scenes in {data_directory}")
    for seed, (split, count) in enumerate(_DEMO_SCENE_COUNTS.items()):
        labels = write_synthetic_split(data_directory, split, count, seed)
        register_coco(f"synthetic_{split}", labels, data_directory / split)

    cfg = load_config("synthetic/watermask_r18_demo")
    cfg.train.output_dir = str(output)
    if steps is not None:
        cfg.train.max_iter = steps
    mask_ap = train(cfg)["segm"]["AP"]

    model = output / "model.safetensors"
    survey = predict(data_directory / "val", output / "survey", weights=model)

    print(f"\nMask AP on {_DEMO_SCENE_COUNTS['val']} held-out synthetic scenes: {mask_ap:.1f}")
    print(f"Model:    {model}\nOverlays: {output / 'survey/overlays'}\nReport:   {survey.report}")
