"""CONTRIBUTING's recipes, followed to the letter on a copy of the source."""

import re
import shutil

import pytest

from support.programs import ROOT, python


def blocks(recipe, language):
    text = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition(f"## {recipe}")[2]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def copy(tmp_path):
    for folder in ("src", "kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def insert_after(path, line, added):
    text = path.read_text("utf-8")
    assert line in text, f"{path.name} has no line {line!r}"
    path.write_text(text.replace(line, line + added), "utf-8")


def run_in(copy, program):
    return python("-c", program, PYTHONPATH=f"{copy / 'src'}:{copy / 'kernels'}")


def test_a_new_backend_is_selected_explained_and_run(copy):
    declaration, name, place = blocks("Add a backend", "py")[:3]
    package = copy / "src" / "sdpa_dispatch"
    (package / "backends" / "one_key").mkdir()
    (package / "backends" / "one_key" / "__init__.py").write_text(declaration)
    insert_after(package / "selection" / "names.py", '    MATH = "math"\n', f"    {name}")
    insert_after(package / "selection" / "priority.py", "PRIORITY = (\n", f"    {place}")
    program = """
import torch, sdpa_dispatch as sd
query, key = torch.randn(2, 4, 5, 8), torch.randn(2, 4, 1, 8)
with sd.record() as calls:
    out = sd.scaled_dot_product_attention(query, key, key)
torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(query, key, key))
print(calls[0], sd.explain(query, query, query, softcap=2.0))
"""
    expected = r"one_key +selected.*one_key +rejected +key_length: got 5 keys.*softcap"
    assert re.search(expected, run_in(copy, program), re.DOTALL)


def test_a_new_keyword_is_computed_by_math_rejected_by_the_rest_and_seen_by_a_warm_call(copy):
    for file, hunks in re.findall(
        r"--- (\S+)\n(.*?)(?=--- |\Z)", blocks("Add a keyword", "diff")[0], re.DOTALL
    ):
        for hunk in hunks.split("@@\n"):
            line, *added = (each[1:] for each in hunk.splitlines(keepends=True))
            insert_after(copy / file, line, "".join(added))
    program = """
import pytest, torch, sdpa_dispatch as sd
from torch.nn.functional import scaled_dot_product_attention as torchs

ours, operands = sd.scaled_dot_product_attention, [torch.randn(2, 4, 5, 16) for _ in range(3)]
for temperature in [None] * 3 + [torch.tensor(2.0)] * 3 + [torch.tensor(4.0), None]:
    scale = 0.25 if temperature is None else 0.25 / temperature.item()
    torch.testing.assert_close(ours(*operands, temperature=temperature), torchs(*operands, scale=scale))

temperature = torch.tensor(2.0, requires_grad=True)
gradients = (
    torch.autograd.grad(out.sin().sum(), temperature)
    for out in (ours(*operands, temperature=temperature), torchs(operands[0] / temperature, *operands[1:]))
)
torch.testing.assert_close(*gradients)

for device in (None, "h100"):
    decision = sd.explain(*operands, temperature=temperature, device=device)
    assert decision.backend is sd.SDPBackend.MATH
    for backend in set(sd.SDPBackend) - {decision.backend}:
        assert "temperature" in [each.check for each in decision.rejections[backend]], backend

class Model(torch.nn.Module):
    def forward(self, x):
        return ours(x, x, x, temperature=x.sum())

with pytest.raises(Exception, match="cannot hold temperature"):
    torch.export.export(Model(), (operands[0],))
print("done")
"""
    assert "done" in run_in(copy, program)
