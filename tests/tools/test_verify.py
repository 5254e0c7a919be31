"""`verify` and `replay`: silence on a right run, and on a wrong one the place, the cause and the call."""

import gc
import json
import math
import pickle
import random
import re
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sdpa_dispatch as sd
from sdpa_dispatch.cli import main
from sdpa_dispatch.diagnostics.verification import announce_limit
from sdpa_dispatch.runtime import plans
from sdpa_dispatch.selection.names import BACKENDS
from support.calls import CALLS, attend, dense, packed, paged, trained

READS_A_FILE = json.dumps([1, "mask_mod", "f", [["aten.from_file.default", ["name"], {}, None, []]], 0, None])
FIXTURE = Path(__file__).parent.parent / "fixtures" / "call-v1.pt"


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    announce_limit.cache_clear()


@pytest.fixture(autouse=True)
def without_the_interpreter(monkeypatch):
    """It would take most of replay's time."""
    monkeypatch.setattr(
        "sdpa_dispatch.cli.replay.BACKENDS", {x: BACKENDS[x] for x in ("cudnn", "native", "tiled", "math")}
    )


@pytest.fixture
def plant(monkeypatch):
    """Puts `fault(run, call)` in the place of a backend's runner."""

    def plant(name, fault):
        backend = BACKENDS[name]
        prepare = lambda spec: lambda call: fault(backend.prepare(spec), call)  # noqa: E731
        monkeypatch.setitem(BACKENDS, name, backend._replace(prepare=prepare))
        plans.clear()

    yield plant
    plans.clear()


def scaling_the_output(run, call):
    out, lse = run(call)
    return out * (1.2 if out.dtype == torch.bfloat16 else 1.01), lse


def scaling_a_gradient(name, factor):
    def fault(run, call):
        alias = getattr(call, name)[...]
        alias.register_hook(lambda gradient: gradient * factor)
        return run(call._replace(**{name: alias}))

    return fault


def step(arguments, function=attend):
    """The results, and every gradient."""
    outputs = function(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [each for each in arguments.values() if torch.is_tensor(each) and each.requires_grad]
    if not leaves:
        return outputs
    upstreams = [torch.randn_like(each) for each in outputs]
    return *outputs, *torch.autograd.grad(outputs, leaves, upstreams, allow_unused=True)


def failure(arguments, function=step):
    with sd.verify(), pytest.raises(sd.VerificationError) as caught:
        function(arguments)
    return caught.value


@pytest.mark.parametrize(
    "backends", [("cpu", "tiled", "math"), ("native", "tiled", "math"), ("math",)], ids="+".join
)
@pytest.mark.parametrize("kind", CALLS)
def test_a_right_run_is_unchanged(kind, backends):
    def run():
        torch.manual_seed(1)
        with sd.sdpa_kernel(backends, set_priority=True):
            return step(trained(CALLS[kind]())), torch.get_rng_state()

    pythons_state, expected = random.getstate(), run()
    with sd.verify():
        torch.testing.assert_close(run(), expected, atol=0, rtol=0)
    assert random.getstate() == pythons_state


@pytest.mark.parametrize("kind", [kind for kind in CALLS if not kind.startswith("no ")])
def test_a_wrong_output_is_caught_and_replayed(plant, capsys, kind):
    plant("math", scaling_the_output)
    with sd.sdpa_kernel("math"):
        error = failure(trained(CALLS[kind]()))
    assert re.search("on backend math: against float64, the output has [0-9,.]+ times", str(error))
    status = main(["replay", str(error.path)])
    printed = capsys.readouterr()
    assert status == 1 and re.findall(r"(\w+) +FAILED", printed.out) == ["math"]
    assert re.search("tiled +ok +out [01]", printed.out)


@pytest.mark.parametrize("kind", ["causal GQA", "log-sum-exp", "packed dropout", "score_mod", "2-D"])
def test_a_wrong_gradient_of_the_query_is_caught(plant, capsys, kind):
    plant("math", scaling_a_gradient("query", 1.01))
    with sd.sdpa_kernel("math"):
        error = failure(trained(CALLS[kind]()))
    assert "the gradient of query has" in str(error)
    assert main(["replay", str(error.path)]) == 1
    assert re.search(r"math +FAILED +out 0.*dquery [0-9,]{3}", capsys.readouterr().out)


def test_a_wrong_log_sum_exp_is_caught(plant):
    plant("cpu", lambda run, call: (run(call)[0], run(call)[1] + 0.01))
    assert "the log-sum-exp has" in str(failure(dense(return_lse=True)))


def test_every_head_and_batch_gets_its_turn(plant):
    def fault(run, call):
        out, _ = run(call)
        out[1, 2, 7] = 0
        return out, None

    plant("cpu", fault)
    assert re.search(
        r"batch 1, heads \[2\]", str(failure(dense(), lambda x: [attend(**x) for _ in range(300)]))
    )


def spoilt(arguments, name, index, number=math.nan):
    arguments[name][index] = number
    return arguments


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            lambda: spoilt(dense(), "query", (1, 2, 3, 0)),
            "from query, which has NaN at batch 1, head 2, row 3",
        ),
        (
            lambda: spoilt(dense(kv_heads=2, window_size=(2, 0)), "key", (0, 1, 9)),
            "NaN at batch 0, head 2, row 9. It comes from key, which has NaN at batch 0, head 1, key 9",
        ),
        (lambda: spoilt(dense(), "value", (1, 0, 4, 2), math.inf), "has inf at .*from value, which has inf"),
        (
            lambda: spoilt(dense(attn_mask=torch.zeros(21, 33)), "attn_mask", (5, 6), math.inf),
            "attn_mask.*key 6",
        ),
        (lambda: spoilt(dense(sinks=torch.zeros(4)), "sinks", 3), "from sinks, which has NaN at head 3"),
        (lambda: spoilt(dense(alibi_slopes=torch.ones(4)), "alibi_slopes", 1), "from alibi_slopes"),
        (
            lambda: dense(score_mod=lambda s, b, h, i, j: s + (i - j).float().sqrt()),
            "score_mod, which returns NaN",
        ),
        (lambda: spoilt(spoilt(dense(), "query", 0, 1e30), "key", 0, 1e30), r"overflows too: query 1e\+30"),
        (lambda: spoilt(packed(), "key", (17, 1)), "from key, which has NaN at sequence 2, head 1, key 2"),
        (lambda: spoilt(paged(), "value", (6, 1)), "from value, which has NaN at sequence 2, head 0, key 5"),
        (
            lambda: spoilt(dense(is_causal=True), "value", (0, 0, 20)),
            "key 20. The row does not see that value",
        ),
    ],
)
def test_a_nan_is_traced_to_its_input(arguments, words):
    with sd.sdpa_kernel("math"):
        assert re.search(words, str(failure(arguments())))


def test_a_nan_from_nowhere_is_the_backends(plant):
    plant("cpu", lambda run, call: (run(call)[0] / 0, None))
    assert "the backend is at fault" in str(failure(dense()))


def test_a_nan_that_a_backend_swallows_is_reported(capsys):
    with sd.sdpa_kernel("native"):
        error = failure(spoilt(dense(1, 1), "query", (0, 0, 0)))
    assert "query" in str(error) and "NaN" in str(error)
    main(["replay", str(error.path)])
    assert re.search(r"note: query has NaN at \[0, 0, 0, 0\](.|\n)*math +ok", capsys.readouterr().out)


def test_a_nan_that_reaches_no_result_is_let_be():
    unwritten = spoilt(dense(seqused_k=torch.tensor([33, 9])), "value", (1, slice(None), 20))
    hidden = spoilt(dense(1, 1, 300, 300, attn_mask=torch.arange(300) < 40), "value", (0, 0, 299))
    with sd.verify():
        assert attend(**unwritten).isfinite().all() and attend(**hidden).isfinite().all()


def test_a_nan_in_backward_is_traced(plant):
    def from_the_loss(arguments):
        (attend(**arguments) * spoilt({"x": torch.ones(21, 8)}, "x", (4, 1))["x"]).sum().backward()

    words = (
        r"the gradient of query has NaN .* the gradient that arrived for the output has NaN at \[0, 0, 4, 1\]"
    )
    assert re.search(words, str(failure(trained(dense()), from_the_loss)))
    plant("cpu", scaling_a_gradient("value", math.inf))
    assert re.search("gradient of value has -?inf.* are finite", str(failure(trained(dense()))))


def test_a_loss_scaler_may_overflow_float16(caplog):
    weight, scaler = torch.randn(1, 2, 9, 8, requires_grad=True), torch.amp.GradScaler("cpu", 2.0**22)
    optimizer = torch.optim.SGD([weight], 0.1)
    with sd.verify():
        for _ in range(12):
            with torch.autocast("cpu", torch.float16):
                loss = attend(query=weight, key=weight * 2, value=weight * 3).float().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert 2.0**10 < scaler.get_scale() < 2.0**20 and caplog.text.count("loss scaling") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sharp_rows_raise_no_false_alarm(dtype):
    """In a decode step the sample is one row, whose plain error may be nothing by luck."""
    with sd.verify(), sd.record() as calls:
        for _ in range(150):
            step(trained(dense(1, 1, rows=1, dtype=dtype, scale=6.0)))
    assert len(calls) == 150


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: attend(query=x, key=x, value=x) + x,
        lambda x: checkpoint(
            lambda y: attend(query=y * 2, key=y, value=y, dropout_p=0.2), x, use_reentrant=False
        ),
        lambda x: checkpoint(
            lambda y: attend(query=y * 2, key=y, value=y, dropout_p=0.2), x, use_reentrant=True
        ),
        lambda x: torch.autograd.grad(attend(query=x * 2, key=x, value=x).sin().sum(), x, create_graph=True)[
            0
        ],
        lambda x: torch.autograd.functional.jacobian(
            lambda y: attend(query=y * 2, key=x, value=x), x, True, False, True
        ),
        lambda x: sd.nn.MultiheadAttention(8, 2)(x[0], x[0] * 2, x[0] * 3)[1] * x.sum(),
        lambda x: attend(
            **dict.fromkeys(
                ("query", "key", "value"),
                torch.nested.as_nested_tensor(
                    [x[0, 0, :, None], x[0, 1, :3, None]], layout=torch.jagged
                ).transpose(1, 2),
            )
        ).values(),
    ],
    ids=["one tensor", "checkpoint", "reentrant", "second order", "Jacobian", "weights", "jagged"],
)
def test_autograds_other_uses_are_unchanged(wrap):
    def run():
        torch.manual_seed(1)
        leaf = torch.randn(1, 2, 5, 8, requires_grad=True)
        wrap(leaf).sin().sum().backward()
        return leaf.grad

    expected = run()
    with sd.verify():
        assert torch.equal(run(), expected)


@pytest.mark.parametrize("kind", ["log-sum-exp", "listed keys", "bool mask"])
def test_rows_with_no_key_do_not_upset_anomaly_detection(kind):
    with sd.verify(), torch.autograd.set_detect_anomaly(True):
        assert step(trained(CALLS[kind]()))[0].isfinite().all()


def test_it_keeps_no_tensor_past_backward():
    leaf = torch.randn(1, 2, 5, 8, requires_grad=True)
    gc.disable()
    try:
        with sd.verify():
            kept, storages = [], []
            for does_backward in (True, False):
                query = leaf * 2
                storages.append(weakref.ref(query.untyped_storage()))
                loss = attend(query=query, key=leaf, value=leaf).sum()
                if does_backward:
                    loss.backward()
                    kept.append(loss)
            del query, loss
        assert [each() for each in storages] == [None, None]
    finally:
        gc.enable()


class Block(torch.nn.Module):
    def forward(self, x):
        return sd.scaled_dot_product_attention(x, x, x * self.factor)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block() for _ in range(3))
        for block, factor in zip(self.blocks, (1, math.inf, 1), strict=True):
            block.factor = torch.tensor(factor)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_the_error_names_the_line_the_layer_the_backend_and_the_tensor(is_compiled):
    torch._dynamo.reset()
    model = torch.compile(Model(), fullgraph=True, backend="aot_eager") if is_compiled else Model()
    error = failure(torch.randn(1, 2, 5, 8), model)
    line = Block.forward.__code__.co_firstlineno + 1
    assert re.search(
        f"test_verify.py:{line}, layer blocks.1 of Model.*on backend cpu.*from value", str(error)
    )
    assert (
        "holds your tensors" in str(error)
        and str(error.path) in str(error)
        and isinstance(error, RuntimeError)
    )
    assert (
        torch.load(error.path, weights_only=True)["version"] == 1 and error.path.stat().st_mode & 0o077 == 0
    )
    assert pickle.loads(pickle.dumps(error)).path == error.path


def test_a_compiled_run_is_unchanged_and_says_what_is_not_checked(caplog):
    torch._dynamo.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")

    def run():
        torch.manual_seed(1)
        return step(trained(dense(dropout_p=0.2, return_lse=True)), compiled), torch.get_rng_state()

    expected = run()
    with sd.verify():
        torch.testing.assert_close(run(), expected, atol=0, rtol=0)
        torch.vmap(lambda x: attend(query=x, key=x, value=x))(torch.randn(2, 1, 1, 3, 8))
    assert all(
        each in caplog.text for each in ("no gradient in a compiled", "only for NaN", "under torch.func")
    )


def test_threads_autocast_and_inference_mode(plant):
    def run(_):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            return attend(**dense(attn_mask=torch.rand(21, 33) > 0.5)).dtype

    with sd.verify(), ThreadPoolExecutor(3) as pool:
        assert set(pool.map(run, range(12))) == {torch.bfloat16}
        plant("cpu", scaling_the_output)
        assert isinstance(pool.submit(run, 0).exception(), sd.VerificationError)


def test_the_variable_reaches_a_warm_call(monkeypatch):
    arguments = spoilt(dense(), "query", 0)
    for _ in range(3):
        attend(**arguments)
    monkeypatch.setenv("SDPA_VERIFY", " Yes")
    with pytest.raises(sd.VerificationError):
        attend(**arguments)
    monkeypatch.setenv("SDPA_VERIFY", "off")
    assert attend(**arguments).isnan().any()
    monkeypatch.setenv("SDPA_VERIFY", "always")
    with pytest.raises(sd.InvalidArgumentError, match="SDPA_VERIFY 'always'"):
        attend(**arguments)


def test_the_file_holds_a_view_without_its_storage():
    cache = torch.zeros(1, 4, 10_000, 8)[:, :, :33]
    assert failure(spoilt(dense(1) | {"key": cache}, "query", 0)).path.stat().st_size < 50_000


def test_a_full_disk_does_not_hide_the_finding(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    error = failure(spoilt(dense(), "query", 0))
    assert error.path is None and "from query" in str(error) and "could not be saved" in str(error)


def test_the_first_format_replays_on_every_backend(monkeypatch, capsys):
    """A packed training step with dropout, whose backward pass failed."""
    monkeypatch.setattr("sdpa_dispatch.cli.replay.BACKENDS", BACKENDS)
    assert main(["replay", str(FIXTURE)]) == 0
    printed = capsys.readouterr().out
    assert all(re.search(f"{name} +(ok|skipped)", printed) for name in BACKENDS)
    assert re.search("cpu +ok +out .*, lse .*, dquery .*, dkey .*, dvalue .*, dsinks", printed)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x | {"version": 2}, "has version 2"),
        (lambda x: x["tensors"], "no call that verify saved"),
        (lambda x: x | {"failure": Model()}, "damaged"),
        (lambda x: x | {"tensors": {"query": x["tensors"]["query"]}}, "'key' is missing"),
        (
            lambda x: x | {"tensors": x["tensors"] | {"cu_seq_k": torch.tensor([0, 1, 2, 99])}},
            "cu_seq_k ends at 99",
        ),
        (lambda x: x | {"tensors": x["tensors"] | {"grad_out": torch.ones(3)}}, "grad_out"),
        (
            lambda x: x | {"functions": [[], json.dumps({"mask_mod": READS_A_FILE})]},
            "only torch's arithmetic",
        ),
        (lambda x: x | {"options": {"temperature": 2}}, "temperature"),
        (lambda x: x | {"gradients": ["cu_seq_q"]}, "cu_seq_q can have no gradient"),
    ],
)
def test_a_bad_file_is_named(tmp_path, capsys, change, words):
    torch.save(change(torch.load(FIXTURE, weights_only=True)), tmp_path / "call.pt")
    assert main(["replay", str(tmp_path / "call.pt")]) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", [None, b"", b"text", FIXTURE.read_bytes()[:999]], ids=["absent", "empty", "text", "cut"]
)
def test_a_file_that_is_no_archive_is_named(tmp_path, capsys, content):
    if content is not None:
        (tmp_path / "call.pt").write_bytes(content)
    assert main(["replay", str(tmp_path / "call.pt")]) == 2 and "call.pt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("factor", "status", "words"), [("1", 0, "saw 1 attention"), ("1e39", 1, "script.py:3")]
)
def test_the_command_checks_an_unchanged_script(tmp_path, capsys, factor, status, words):
    (tmp_path / "script.py").write_text(
        "import sys, torch\nx = torch.ones(1, 2, 5, 8) * float(sys.argv[1])\n"
        "torch.nn.functional.scaled_dot_product_attention(x, x, x)"
    )
    assert (
        main(["verify", str(tmp_path / "script.py"), factor]) == status and words in capsys.readouterr().err
    )
