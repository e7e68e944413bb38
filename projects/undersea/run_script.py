"""Run one of Detectron2's scripts, unmodified, on the YAML configs of WaterMask and ViT-UWA.

Usage: python -m undersea.run_script detectron2/demo/demo.py --config-file ...
"""

import argparse
import runpy
import sys
from pathlib import Path

from .errors import exit_on_user_error, require_detectron2

with exit_on_user_error():
    require_detectron2()
    from detectron2.config.defaults import _C as DEFAULT_CONFIG

    from vit_uwa import add_vit_uwa_config
    from watermask import add_watermask_config

    from .compat import disable_telemetry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path, help="a script that starts from get_cfg()")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's arguments")
    args = parser.parse_args()
    add_watermask_config(DEFAULT_CONFIG)
    add_vit_uwa_config(DEFAULT_CONFIG)
    sys.argv = [str(args.script), *args.arguments]
    sys.path.insert(0, str(args.script.resolve().parent))
    with exit_on_user_error(), disable_telemetry():
        runpy.run_path(str(args.script), run_name="__main__")


if __name__ == "__main__":
    main()
