"""Runs a script under patch(), and reports what its attention costs and how to make it cheaper."""

import argparse
import json
import runpy
import sys
import traceback
from pathlib import Path

from ..diagnostics.profile import profile
from ..errors import InvalidArgumentError
from ..integrations.patch import patch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def run(options: argparse.Namespace) -> int:
    script, output = options.script, options.json and options.json.resolve()
    if not script.is_file():
        raise InvalidArgumentError(f"there is no script {script}")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise InvalidArgumentError(f"cannot write {output}: it must be a file in a folder that exists")
    outer = sys.argv, sys.path
    sys.argv, sys.path = [str(script), *options.arguments], [str(script.resolve().parent), *sys.path]
    try:
        with patch(), profile() as report:
            status = _status_of(script)
    finally:
        sys.argv, sys.path = outer
    print(report)
    if any(site.advice for site in report.sites):
        print(
            "\nTo follow this advice, import the function from sdpa_dispatch, or call sdpa_dispatch.patch()."
        )
    if output:
        output.write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")
    return status


def _status_of(script: Path) -> int:
    """However the script ends, what it did until then is reported."""
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()
        return 1
    return 0
