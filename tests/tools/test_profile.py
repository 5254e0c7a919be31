"""`profile`: its table, and advice that holds when it is followed."""

import json
import random
import re
from unittest import mock

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.cli import main
from sdpa_dispatch.diagnostics.stopwatch import Stopwatch

attention = sd.scaled_dot_product_attention


def tuning_for(*calls):
    with sd.profile() as report:
        for arguments in calls:
            attention(**arguments)
    (site,) = report.sites
    return site.advice


def masked(mask, rows=100, keys=100, **others):
    query, key, value = (torch.randn(2, 4, length, 8) for length in (rows, keys, keys))
    return {"query": query, "key": key, "value": value, "attn_mask": mask, **others}


I, J = torch.arange(100)[:, None], torch.arange(100)  # noqa: E741
REAL = torch.tensor([100, 41])[:, None, None, None] > J
CAUSAL, LOWEST = J <= I, torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (CAUSAL, "in its place pass is_causal=True$"),
        (torch.where(CAUSAL, 0, LOWEST), "pass is_causal=True$"),
        (CAUSAL & (I - J < 64), r"pass window_size=\(63, 0\)$"),
        (REAL, "is padding: in its place pass seqused_k=lengths"),
        (REAL & CAUSAL, "pass is_causal=True, seqused_k=lengths"),
        (REAL.flip(3) & CAUSAL, "causal with padding: pass attn_mask=mask"),
        (REAL.flip(3).expand(2, 1, 100, 100), "the same in every row"),
        (CAUSAL & (I // 30 == J // 30), "packed documents.*is_causal=True"),
        (I // 30 == J // 30, r"packed documents.*longest\)"),
        (torch.zeros(100, 100), "hides nothing"),
        (CAUSAL ^ ((I == 70) & (J == 3)), None),
        (CAUSAL.float().log() + 0.01 * J, None),
        (torch.where(REAL.flip(3) & CAUSAL, 0, LOWEST), None),
        (torch.zeros(100, 100, requires_grad=True), None),
    ],
)
def test_a_mask_is_named_only_for_what_it_is(mask, words):
    advice = tuning_for(masked(mask))
    assert len(advice) == bool(words) and (not words or re.search(words, advice[0])), advice


def test_pasted_advice_gives_the_same_results():
    followed = 0
    for seed in range(400):
        rng, calls = random.Random(seed), []
        left, right, is_padded, shifts = (
            rng.choice([2, 5, 99]),
            rng.choice([0, 0, 2, 99]),
            *rng.choices([0, 1], k=2),
        )
        first = rng.choice([0, 0, 0, 2])
        for _ in range(2):
            rows, keys = rng.choice([(1, 9), (7, 7), (4, 12), (7, 5)])
            lengths = torch.tensor([keys, rng.randint(1, keys) if is_padded else keys])
            used, j = lengths[:, None, None, None], J[:keys]
            gaps = I[:rows] + (used - rows) * shifts - j
            mask = (
                (gaps <= left)
                & (-gaps <= right)
                & (j < used)
                & (j >= first)
                & (torch.rand(rows, keys) > rng.choice([0, 0, 0, 0.1]))
            )
            calls.append(
                masked(None if rng.random() < 0.1 else mask, rows, keys, is_causal=rng.random() < 0.3)
            )
        for advice in tuning_for(*calls):
            for call in calls if "documents" not in advice else ():
                mask = (
                    torch.ones(2, 1, 1, call["key"].shape[2], dtype=torch.bool)
                    if call["attn_mask"] is None
                    else call["attn_mask"]
                )
                names = {"mask": mask, "lengths": (mask * (J[: mask.shape[3]] + 1)).amax((1, 2, 3))}
                keywords = eval(f"dict({advice.partition('pass ')[2].partition(', with')[0]})", names)
                torch.testing.assert_close(
                    attention(**call | {"attn_mask": None} | keywords), attention(**call), msg=advice
                )
                followed += 1
    assert followed > 100


def test_advice_must_suit_every_call_of_a_site():
    assert not tuning_for(masked(CAUSAL), masked(~CAUSAL | (I == J)))
    (advice,) = tuning_for(masked(CAUSAL), masked(None, rows=1))
    assert advice.endswith('is_causal=True, align="bottom_right"')


@pytest.mark.parametrize(
    "calls",
    [
        [masked(REAL, rows=4, is_causal=True), masked(REAL, rows=1)],
        [masked(REAL.flip(3) & CAUSAL), masked(REAL.flip(3), rows=1, is_causal=True)],
        [masked(REAL[:1], keys=100, rows=103, is_causal=True), masked(J <= I + 3)],
    ],
)
def test_advice_does_not_move_a_calls_own_causality(calls):
    assert not [each for each in tuning_for(*calls) if "bottom_right" in each]


def test_a_mask_that_changes_in_place_is_read_again():
    arguments = masked(CAUSAL.clone())
    with sd.profile() as report:
        for _ in range(2):
            attention(**arguments)
            arguments["attn_mask"][50, 20] = False
    assert not report.sites[0].advice


def test_repeated_heads_a_copy_and_a_fall_to_math():
    plain = masked(None)
    repeated = {name: plain[name][:, :2].repeat_interleave(2, 1) for name in ("key", "value")}
    assert "repeat each head 2 times: pass their 2 own heads" in tuning_for(plain | repeated)[0]
    assert not tuning_for(plain | {"key": repeated["key"]}) and not tuning_for(plain | repeated, plain)
    assert "copied key" in tuning_for(plain | {"key": torch.randn(2, 4, 8, 100).mT})[0]
    (fall,) = tuning_for(plain | {"alibi_slopes": torch.ones(4, requires_grad=True)})
    assert "fell to math" in fall and "not cpu: gradient: alibi_slopes requires" in fall


def test_a_row_for_each_site_most_costly_first():
    leaves = torch.randn(3, 1, 4, 512, 32, requires_grad=True)
    with sd.profile() as report, sd.record() as calls:
        for keys in range(10, 110):
            attention(*(torch.randn(1, 2, length, 8) for length in (1, keys, keys)))
        attention(*leaves, is_causal=True).mul(2).sum().backward()
    decode, train = sorted(report.sites, key=lambda site: site.line)
    assert (decode.calls, decode.sizes["S"], decode.backends, decode.backward_seconds) == (
        100,
        (10, 109),
        {"cpu": 100},
        0,
    )
    assert train.backward_seconds > 0 and train.forward_seconds > 0 and decode.share + train.share < 1
    assert report.sites[0].share >= report.sites[1].share and len(calls) == 101
    assert "1, 2, 1, 10-109, 8" in str(report) and len(str(report).splitlines()) == 4
    assert json.loads(json.dumps(report.to_dict()))["sites"][0]["file"] == __file__
    torch.testing.assert_close(
        leaves.grad, torch.autograd.grad(attention(*leaves, is_causal=True).mul(2).sum(), leaves)[0]
    )


def test_calls_in_a_graph_are_counted_and_read():
    torch._dynamo.reset()
    with sd.profile() as report:
        torch.compile(attention, fullgraph=True, backend="aot_eager")(**masked(CAUSAL))
    assert "1 calls in graphs are not timed" in str(report) and "is_causal=True" in str(report)


def test_device_events_are_awaited_only_at_the_end():
    watch, events = (
        Stopwatch(),
        [mock.Mock(**{"query.return_value": False, "elapsed_time.return_value": 2.0}) for _ in range(4)],
    )
    watch.add(*events[:2])
    watch.add(*events[2:])
    assert not any(event.synchronize.called for event in events)
    assert watch.total() == pytest.approx(0.004)


@pytest.mark.gpu
def test_on_a_gpu_no_call_waits():
    arguments = {name: each.cuda() for name, each in masked(CAUSAL).items()}
    attention(**arguments)
    with sd.profile() as report:
        torch.cuda.set_sync_debug_mode("error")
        try:
            attention(**arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert report.sites[0].forward_seconds > 0 and "is_causal=True" in str(report)


def test_with_no_call_it_says_why():
    tokens = torch.randn(5, 2, 8)
    with sd.patch(), sd.profile() as report:
        torch.nn.MultiheadAttention(8, 2)(tokens, tokens, tokens)
    assert not report.sites and "need_weights=True" in str(report)


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_the_command_runs_a_script_unchanged(tmp_path, capsys, ending, status):
    (tmp_path / "sizes.py").write_text("HEADS = 3")
    (tmp_path / "script.py").write_text(f"""import sys, torch, sizes
if __name__ == "__main__" and sys.argv[1] == "--json":
    torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, sizes.HEADS, int(sys.argv[2]), 8))
{ending}""")
    assert (
        main(["profile", "--json", str(tmp_path / "out.json"), str(tmp_path / "script.py"), "--json", "17"])
        == status
    )
    assert re.search(r"script.py:3 +1 +1, 3, 17, 17, 8 +cpu", capsys.readouterr().out)
    assert json.loads((tmp_path / "out.json").read_text())["sites"][0]["calls"] == 1
    assert main(["profile", str(tmp_path / "missing.py")]) == 2


@pytest.mark.parametrize("mask", ["None", "torch.ones(9, 9).bool().tril().triu(-2)"])
def test_the_command_says_that_its_advice_needs_our_function(tmp_path, capsys, mask):
    script = tmp_path / "script.py"
    script.write_text(
        f"import torch\ntorch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 9, 8), {mask})"
    )
    assert main(["profile", str(script)]) == 0
    assert ("import the function from sdpa_dispatch" in capsys.readouterr().out) == (mask != "None")


def test_a_script_finds_its_own_file_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text("import os\nos.chdir('..')\nassert os.path.exists(__file__)")
    monkeypatch.chdir(tmp_path)
    assert main(["profile", "script.py"]) == 0


def test_advice_for_torchs_multihead_module_names_one_that_takes_it():
    theirs, ours, tokens = (
        torch.nn.MultiheadAttention(8, 2),
        sd.nn.MultiheadAttention(8, 2),
        torch.randn(100, 2, 8),
    )
    with sd.patch(), sd.profile() as report:
        expected, _ = theirs(tokens, tokens, tokens, ~REAL[:, 0, 0], False, ~CAUSAL)
    keywords, module = report.sites[0].advice
    assert "is_causal=True, seqused_k=lengths" in keywords and "sdpa_dispatch.nn.MultiheadAttention" in module
    ours.load_state_dict(theirs.state_dict())
    got, _ = ours(
        tokens, tokens, tokens, need_weights=False, is_causal=True, seqused_k=torch.tensor([100, 41])
    )
    torch.testing.assert_close(got, expected)
