"""Runs a script under patch() and verify(), which stops it at the first wrong or non-finite attention call."""

import argparse
import itertools
import sys

from ..core import environment
from ..integrations.patch import patch
from ..runtime.observers import Run, Sighting, observing
from . import script
from .script import add_arguments

__all__ = ["add_arguments", "run"]


def run(options: argparse.Namespace) -> int:
    program, arrivals = script.Script(options), itertools.count()

    def count(sighting: Sighting, run: Run | None) -> Run | None:
        next(arrivals)
        return run

    # The variable, unlike a block, also reaches the processes that the script starts.
    with patch(), environment.overridden("SDPA_VERIFY", "1"), observing(count):
        status = program.run()
    if status == 0 and not sys.stderr.closed:
        calls = next(arrivals)
        hint = "" if calls else "; the profile command lists the usual causes"
        print(f"sdpa: verify saw {calls} attention calls in this process{hint}", file=sys.stderr)
    return script.exit_with(status)
