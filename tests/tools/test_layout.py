"""The source's layers."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from sdpa_dispatch._private_names import COSTS
from support.programs import ROOT

PACKAGE = ROOT / "src" / "sdpa_dispatch"
# A module may import only from its own part and from those in later groups.
LAYERS = [
    ("__main__",),
    ("cli",),
    ("diagnostics", "integrations", "nn", "distributed", "flash_attn"),
    ("varlen",),
    ("api", "merge"),
    ("adapters",),
    ("runtime",),
    ("selection",),
    ("backends",),
    ("core",),
    ("functions",),
    ("quantization",),
    ("errors", "_compat"),
    ("_private_names",),
]
NOT_PRIVATE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_value_"}
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
SOURCES = [
    path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"
]


def imported_by(source):
    """The parts of each path that it imports from within the package."""
    for node in ast.walk(ast.parse((PACKAGE / source).read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*source.parts[: -node.level], *(node.module or "").split(".")[: 9 if node.module else 0])
            yield from ((*base, alias.name) for alias in node.names if alias.name != "__version__")


def test_imports_point_one_way():
    for source in SOURCES:
        own = Path(source.parts[0]).stem
        for part, *_ in imported_by(source):
            assert part == own or DEPTH[part] > DEPTH[own], f"{source} imports {part}"


def test_no_two_folders_import_each_other():
    folders = {}
    for source in SOURCES:
        for parts in imported_by(source):
            folder = next(
                each
                for size in range(len(parts), -1, -1)
                if (each := PACKAGE.joinpath(*parts[:size])).is_dir()
            )
            if PACKAGE not in (folder, (PACKAGE / source).parent) and folder != (PACKAGE / source).parent:
                folders.setdefault((PACKAGE / source).parent, set()).add(folder)
    assert len(list(graphlib.TopologicalSorter(folders).static_order())) > 10


def test_the_kernels_stand_alone():
    for path in (ROOT / "kernels").rglob("*.py"):
        assert not re.search(r"(from|import) sdpa_dispatch\b", path.read_text("utf-8")), path


def private_names(source):
    """Those that it imports from outside the package or reads as attributes, but for its own and a named tuple's."""
    text = (PACKAGE / source).read_text("utf-8")
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            parts = [] if re.search(rf"\b(self|cls)\.{node.attr}\b", text) else [node.attr]
        elif isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
            parts = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
        else:
            continue
        yield from (part for part in parts if re.fullmatch(r"_[^_].*", part) and part not in NOT_PRIVATE)


def test_private_names_are_declared_and_live_in_one_file():
    declared = {part for name in COSTS for part in re.split("[:.]", name)}
    for source in SOURCES:
        allowed = {*declared, "_dynamo_marked_constant"} if source.name == "_compat.py" else set()
        assert set(private_names(source)) <= allowed, source


def test_the_return_type_follows_return_lse(tmp_path):
    api = pytest.importorskip("mypy.api")
    (tmp_path / "user.py").write_text("""
from torch import Tensor
from typing_extensions import assert_type
from sdpa_dispatch import scaled_dot_product_attention as attention, varlen_attn

def use(x: Tensor, flag: bool) -> None:
    assert_type(attention(x, x, x, is_causal=True, softcap=1.0), Tensor)
    assert_type(attention(x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(attention(x, x, x, return_lse=flag), Tensor | tuple[Tensor, Tensor])
    assert_type(varlen_attn(x, x, x, x, x, 1, 1), Tensor)
    assert_type(varlen_attn(x, x, x, x, x, 1, 1, return_lse=True), tuple[Tensor, Tensor])
""")
    report, _, status = api.run(["--config-file", str(ROOT / "pyproject.toml"), str(tmp_path / "user.py")])
    assert status == 0, report
