"""Runs a test module's function in a fresh process, so that a fault fails one test and not the run."""

import os

from .programs import ROOT, python

SEARCH_PATH = os.pathsep.join(
    [*(str(ROOT / folder) for folder in ("src", "kernels", "tests")), os.environ.get("PYTHONPATH", "")]
)


def arguments_for(function, *arguments):
    """For the interpreter. The arguments are literals."""
    module, name = function.__module__, function.__name__
    return (
        "-X",
        "faulthandler",
        "-c",
        f"from {module} import {name}; {name}(*{arguments!r}); print('finished')",
    )


def run_in_child(function, *arguments, **variables):
    assert "finished" in python(*arguments_for(function, *arguments), PYTHONPATH=SEARCH_PATH, **variables)
