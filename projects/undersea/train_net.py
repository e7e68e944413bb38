"""Train or evaluate the model of a lazy config, on a CPU, a GPU, or many GPUs and machines."""

import argparse
from functools import cache, partial

from .errors import exit_on_user_error, require_detectron2
from .process import tune_process

with exit_on_user_error():
    require_detectron2()
    from omegaconf import DictConfig

    from .config.loading import load_config
    from .engine import evaluate, launch, train
    from .engine.environment import choose_device


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--config-file", required=True, help="a path, or a name such as uiis/watermask_r50_1x")
    add(
        "--eval-only",
        action="store_true",
        help="evaluate train.init_checkpoint, or the run's model",
    )
    add("--resume", action="store_true", help="continue the run in train.output_dir")
    add("--num-gpus", type=int, default=1, help="on each machine; without GPUs, CPU processes")
    add("--num-machines", type=int, default=1)
    add("--machine-rank", type=int, default=0)
    add("--dist-url", default="auto", help="the rendezvous address: tcp://FIRST-MACHINE:PORT")
    add("overrides", nargs="*", metavar="key=value", help="such as train.max_iter=1000")
    return parser.parse_intermixed_args()


@cache  # a config is code, and may register something that cannot be registered twice
def _load_config_once(source: str, *overrides: str) -> DictConfig:
    return load_config(source, overrides)


def run_process(args: argparse.Namespace) -> None:
    tune_process()
    with exit_on_user_error():
        cfg = _load_config_once(args.config_file, *args.overrides)
        overridden_keys = [override.partition("=")[0] for override in args.overrides]
        if args.eval_only:
            evaluate(cfg, overridden_keys)
        else:
            train(cfg, args.resume, overridden_keys)


def main() -> None:
    args = parse_arguments()
    with exit_on_user_error():
        device = choose_device(_load_config_once(args.config_file, *args.overrides).train.device)
        launch_options = args.num_gpus, args.num_machines, args.machine_rank, args.dist_url
        launch(partial(run_process, args), device, *launch_options)


if __name__ == "__main__":
    main()
