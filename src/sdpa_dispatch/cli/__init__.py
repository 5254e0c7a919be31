"""`python -m sdpa_dispatch`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import InvalidArgumentError
from . import check, explain, info, profile, replay, tune, verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sdpa_dispatch")
    parser.add_argument("--version", action="version", version=f"sdpa-dispatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (
        ("info", info),
        ("explain", explain),
        ("profile", profile),
        ("verify", verify),
        ("replay", replay),
        ("check", check),
        ("tune", tune),
    ):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except InvalidArgumentError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
