"""Runs a script under patch(), and reports what its attention costs and how to make it cheaper."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..diagnostics.profile import Profiler
from ..diagnostics.report import Report
from ..errors import InvalidArgumentError
from ..integrations.patch import patch
from . import script

# As torchrun, Open MPI and Slurm set them.
_RANKS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the report there, a file for each rank"
    )
    parser.add_argument(
        "--stats", action="store_true", help="add each site's largest logit and least entropy"
    )
    script.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    program, output = script.Script(options), options.json and options.json.expanduser().resolve()
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise InvalidArgumentError(f"cannot write {output}: it must be a file in a folder that exists")
    with _own_stdout() as stdout:
        with patch(), Profiler(options.stats, is_patched_for_now=True).running() as report:
            status = program.run()
        rank = _rank()
        if output:
            output = output if rank is None else output.with_stem(f"{output.stem}.rank{rank}")
            output.write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")
        with contextlib.suppress(ValueError, OSError):  # The script may have closed it.
            sys.stdout.flush()
        stdout.write(_text(report, rank))  # at once, so that ranks do not interleave
    return script.exit_with(status)


@contextlib.contextmanager
def _own_stdout() -> Iterator[TextIO]:
    """One that the script can neither close nor redirect."""
    if (original := sys.__stdout__) is None or sys.stdout is not original:
        yield sys.stdout
        return
    with open(os.dup(original.fileno()), "w", encoding=original.encoding) as stdout:
        yield stdout


def _rank() -> str | None:
    for rank, size in _RANKS.items():
        if os.environ.get(rank, "").strip().isdigit():
            return None if os.environ.get(size, "").strip() in ("", "1") else os.environ[rank].strip()
    return None


def _text(report: Report, rank: str | None) -> str:
    lines = [*([] if rank is None else [f"rank {rank}:"]), str(report), ""]
    if any(gain.is_advised and gain.is_for_our_function for site in report.sites for gain in site.gains):
        lines.append(
            "To follow this advice, import the function from sdpa_dispatch, or call sdpa_dispatch.patch()."
        )
    lines.append("This is one process. Calls in its worker processes, such as a DataLoader's, are not seen.")
    return "\n".join(lines) + "\n"
