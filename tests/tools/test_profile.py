"""`profile`: its table, and advice that holds when it is followed."""

import json
import math
import random
import re
import threading
from functools import partial
from unittest import mock

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.cli import main
from sdpa_dispatch.diagnostics import example, gains, timing
from sdpa_dispatch.diagnostics.stopwatch import Stopwatch, wall_seconds
from sdpa_dispatch.runtime import plans
from sdpa_dispatch.selection.names import BACKENDS
from support.calls import CALLS, attend, trained

attention = sd.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """In the place of real timings, so that no test depends on the machine. By default every change gains."""
    seconds = {"as it is": 2e-3, "torch": 4e-3}

    def fastest_in_turns(steps, device):
        return {name: seconds.get(name, seconds.get("changed", 1e-3)) for name in steps}

    monkeypatch.setattr(gains, "fastest_in_turns", fastest_in_turns)
    return seconds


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
        (REAL.flip(3) & CAUSAL & (I - J < 9), r"a window with padding: pass attn_mask=mask.amax.*\(8, 0\)"),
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


def test_pasted_advice_gives_the_same_results(monkeypatch):
    followed = 0
    monkeypatch.setattr(example.Example, "step", lambda *_: list)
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
    with sd.profile() as report:
        attention(**plain, alibi_slopes=torch.ones(4, requires_grad=True))
    (fall,) = report.sites[0].notes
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
    assert re.search("cpu +not timed +- +not timed", str(report)) and "attention took" not in str(report)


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
    printed = capsys.readouterr().out
    assert ("import the function from sdpa_dispatch" in printed) == (mask != "None")
    assert (
        "quicker here than in torch: call sdpa_dispatch.patch()" in printed and "worker processes" in printed
    )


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
    (advice,) = report.sites[0].advice
    assert "is_causal=True, seqused_k=lengths" in advice and "sdpa_dispatch.nn.MultiheadAttention" in advice
    ours.load_state_dict(theirs.state_dict())
    got, _ = ours(
        tokens, tokens, tokens, need_weights=False, is_causal=True, seqused_k=torch.tensor([100, 41])
    )
    torch.testing.assert_close(got, expected)


def advised(arguments):
    with sd.profile() as report:
        attention(**arguments)
    return report


@pytest.mark.parametrize(
    ("seconds", "is_advised"),
    [({}, True), ({"changed": 1.98e-3}, False), ({"changed": 3e-3}, False), ({"torch": 0.9e-3}, False)],
    ids=["a gain", "within noise", "a loss", "slower than torch"],
)
def test_only_a_change_that_gains_is_advised(clock, seconds, is_advised):
    clock.update(seconds)
    report = advised(masked(CAUSAL))
    (gain,) = report.sites[0].gains
    assert (
        report.sites[0].advice == [gain.change] * is_advised and ("not advised" in str(report)) != is_advised
    )
    assert (gain.sizes, gain.unchanged_seconds, gain.torch_seconds) == (
        (2, 4, 100, 100, 8),
        2e-3,
        clock["torch"],
    )
    times = "1 ms for (2, 4, 100, 100, 8); as it is, 2 ms here (2.00x) and 4 ms in torch (4.00x)"
    assert not is_advised or times in str(report)


@pytest.mark.parametrize(
    "arguments",
    [
        masked(torch.where(CAUSAL & (I - J < 64), 0, LOWEST)),
        masked(REAL & CAUSAL, softcap=3.0, sinks=torch.ones(4)),
        masked(REAL.flip(3) & CAUSAL & (I - J < 9)),
        masked(REAL.flip(3).expand(2, 1, 100, 100)),
        masked(CAUSAL & (I // 30 == J // 30)),
        {name: each[0] if name != "attn_mask" else each for name, each in masked(I // 30 == J // 30).items()},
        masked(None) | {"key": torch.randn(2, 4, 100, 16)[..., ::2]},
    ],
    ids=["window", "keywords", "padded window", "padding", "documents", "3-D documents", "a copy"],
)
def test_what_is_timed_is_the_call_and_its_equal(monkeypatch, arguments):
    timed = []
    monkeypatch.setattr(gains, "on_ours", lambda **given: timed.append((given, example.on_ours(**given))))
    assert advised(arguments).sites[0].advice
    (_, changed), (remade, unchanged) = timed
    if changed.shape != unchanged.shape:  # packed
        unchanged = unchanged.transpose(-3, -2).flatten(0, -3)
    torch.testing.assert_close(changed, unchanged)
    remade |= {name: arguments[name] for name in ("query", "key", "value")}
    torch.testing.assert_close(attention(**remade), attention(**arguments))
    assert sd.explain(**timed[1][0]).repairs == sd.explain(**arguments).repairs


def test_a_busy_machine_does_not_reverse_a_timing(monkeypatch):
    now, rng = [0.0], random.Random(0)

    def taking(milliseconds):
        now[0] += (milliseconds + rng.choice([0, 4, 4, 9])) / 1e3

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    found = timing.fastest_in_turns({each: partial(taking, each) for each in (5.0, 5.3)}, "cpu")
    assert (found[5.0], found[5.3]) == pytest.approx((5e-3, 5.3e-3)) and now[0] < 0.7


def test_timing_leaves_no_trace():
    arguments = trained(masked(CAUSAL, dropout_p=0.1))
    with sd.record() as calls, torch.no_grad(), sd.profile() as report:
        with torch.enable_grad():
            attention(**arguments)
        state = torch.get_rng_state()
    assert report.sites[0].advice and len(calls) == 1 and torch.equal(state, torch.get_rng_state())


class Layer(torch.nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        return attention(x, x, x, self.mask)


class Alternating(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*map(Layer, [CAUSAL & (I - J < 8), CAUSAL] * 2))

    def forward(self, x):
        x = self.layers(x)
        return attention(x, x, x)


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_sites_go_by_model_and_kind_of_layer(backend):
    torch._dynamo.reset()
    models = [
        torch.compile(each, backend=backend) if backend else each for each in (Alternating(), Alternating())
    ]
    with sd.profile() as report:
        for model in models:
            model(torch.randn(1, 2, 100, 8))
    assert len({site.model for site in report.sites}) == 2 and {site.file for site in report.sites} == {
        __file__
    }
    inner, outer = Layer.forward.__code__.co_firstlineno + 1, Alternating.forward.__code__.co_firstlineno + 2
    found = sorted((x.line, x.layers, "".join(x.advice).partition("pass ")[2]) for x in report.sites)
    assert (
        found[::2]
        == found[1::2]
        == [
            (inner, ("layers.0", "layers.2"), "window_size=(7, 0)"),
            (inner, ("layers.1", "layers.3"), "is_causal=True"),
            (outer, (), ""),
        ]
    )
    assert "layers.{0,2}" in str(report)


def test_a_layer_that_is_compiled_alone_or_recomputed_keeps_its_name():
    torch._dynamo.reset()
    model = Alternating()
    for layer in model.layers[:3]:
        layer.compile(backend="aot_eager")
    last = model.layers[3]
    last.forward = lambda x: torch.utils.checkpoint.checkpoint(Layer.forward, last, x, use_reentrant=True)
    with sd.profile() as report:
        model(torch.randn(1, 2, 100, 8, requires_grad=True)).sum().backward()
    assert sorted((site.layers, site.calls) for site in report.sites) == [
        ((), 1),
        (("layers.0", "layers.2"), 2),
        (("layers.1", "layers.3"), 3),
    ]
    assert "backward passes of 3 calls" in str(report) and "over " in str(report)


@pytest.fixture(scope="module")
def alternating_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(
        **sizes,
        vocab_size=50,
        num_hidden_layers=4,
        use_sliding_window=True,
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )
    return transformers.Qwen2ForCausalLM(config).eval()


def generation(model, padding, prompt=20, **keywords):
    ids = torch.randint(1, 50, (2, prompt))
    shown = torch.arange(prompt) >= torch.tensor([[0], [padding]])
    with sd.patch(), sd.profile() as report:
        model.generate(
            ids, attention_mask=shown, min_new_tokens=8, max_new_tokens=8, pad_token_id=0, **keywords
        )
    return sorted(report.sites, key=lambda site: site.layers)


@pytest.mark.parametrize(("padding", "cache"), [(0, None), (3, None), (0, "static")])
def test_a_transformers_user_is_shown_the_window_and_told_dispatch(alternating_model, padding, cache):
    sliding, full = generation(alternating_model, padding, cache_implementation=cache)
    assert (sliding.window, full.window) == (8, None) and sliding.place.startswith("modeling_qwen2.py")
    assert sliding.layers == ("model.layers.0.self_attn", "model.layers.2.self_attn")
    assert sliding.advice[0].startswith("the mask is a window of 8 keys")
    for (advice,) in (sliding.advice, full.advice):
        assert advice.endswith('attn_implementation="dispatch"') and "pass " not in advice


def test_a_model_on_dispatch_gets_no_keyword_either(alternating_model):
    sd.register_transformers()
    alternating_model.set_attn_implementation("dispatch")
    try:
        sliding, full = generation(alternating_model, 3)
    finally:
        alternating_model.set_attn_implementation("sdpa")
    assert (sliding.window, sliding.gains, full.gains) == (8, (), ()) and sliding.place.startswith(
        "modeling_"
    )


def test_a_moment_of_several_threads_is_counted_once():
    first, second, idle = Stopwatch(), Stopwatch(), Stopwatch()
    for watch, start, stop in ((first, 0.0, 4.0), (first, 2.0, 4.0), (second, 3.0, 6.0), (second, 8.0, 9.0)):
        watch.add(start, stop)
    assert wall_seconds([first, second, idle]) == pytest.approx([3 + 2 / 3, 3 + 1 / 3, 0])
    assert wall_seconds([idle]) == [0]


def test_with_threads_no_share_passes_the_whole(monkeypatch):
    barrier, cpu = threading.Barrier(4), BACKENDS["cpu"]

    def waiting(call):
        barrier.wait()
        threading.Event().wait(0.05)
        return call.query, None

    monkeypatch.setitem(BACKENDS, "cpu", cpu._replace(prepare=lambda spec: waiting))
    threads = [threading.Thread(target=lambda: attention(**masked(None, 3, 977))) for _ in range(4)]
    with sd.profile() as report:
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))
    plans.clear()
    (site,) = report.sites
    assert site.forward_seconds >= 0.2 and 0 < site.share <= 1


def test_stats_are_the_largest_logit_and_the_least_mean_entropy_of_a_head():
    calls = [masked(CAUSAL), masked(CAUSAL, scale=2.0), masked(REAL[1:], rows=1)]
    with sd.profile(stats=True) as report:
        for arguments in calls:
            attention(**arguments)
    stats = [sd.attention_stats(x["query"], x["key"], x["attn_mask"], scale=x.get("scale")) for x in calls]
    assert report.sites[0].max_logit == pytest.approx(float(stats[1].max_logit.max()))
    assert report.sites[0].min_entropy == pytest.approx(float(stats[1].entropy.mean((0, 2)).min()))
    assert "max logit" in str(report) and "max logit" not in str(advised(calls[0]))


@pytest.mark.parametrize("kind", CALLS)
def test_every_kind_of_call_has_a_site_and_stats(kind):
    arguments = trained(CALLS[kind]())
    with sd.profile(stats=True) as report:
        attend(**arguments)
    (site,) = report.sites
    assert kind.startswith("no ") or (math.isfinite(site.max_logit) and 0 < site.min_entropy < math.log(34))
