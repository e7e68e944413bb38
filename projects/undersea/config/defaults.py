"""Values for the optional keys of a lazy config, so that Detectron2's own configs are complete."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

_TRAIN_DEFAULTS: dict[str, Any] = {
    "output_dir": "./output",
    "init_checkpoint": "",
    "eval_period": 0,
    "checkpoint_period": 500,
    "log_period": 20,
    "device": "auto",
    "precision": "auto",
    "cuda_graphs": True,
    "max_gradient_norm": None,
    "average_decay": None,
    "seed": -1,
    "accumulation_steps": 1,
    "hooks": [],
    "writers": [],
    "sync_batch_norm": False,
    "ddp": {},
}


def add_train_defaults(cfg: DictConfig) -> DictConfig:
    """Return a copy of ``cfg`` in which ``train`` has every optional key."""
    cfg = cfg.copy()
    keys = set(cfg.train)
    if "checkpoint_period" not in keys and "period" in cfg.train.get("checkpointer", ()):
        cfg.train.checkpoint_period = cfg.train.checkpointer.period
        cfg.train.checkpointer.period = "${period:${..checkpoint_period}}"
        keys.add("checkpoint_period")
    for key, value in _TRAIN_DEFAULTS.items():
        if key not in keys:
            cfg.train[key] = value
    return cfg


def get_dataset_names(cfg: DictConfig, split: str) -> list[str]:
    """Return the registered data sets of ``dataloader.train`` or ``.test``, if it names any."""
    dataset = OmegaConf.select(cfg, f"dataloader.{split}.dataset")
    names = dataset.get("names", ()) if isinstance(dataset, DictConfig) else ()
    return [names] if isinstance(names, str) else list(names)
