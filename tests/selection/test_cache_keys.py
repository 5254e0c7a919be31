"""Calls that need different plans never share one, and each field of the two caches' keys is needed for that."""

import ast
import contextlib
import functools
import inspect
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.flop_counter import FlopCounterMode

import sdpa_dispatch as sd
from sdpa_dispatch import _compat
from sdpa_dispatch.adapters.functions import has_mods_or_indices, with_block_mask, with_recorded_mods
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.devices import PROFILES, read_device
from sdpa_dispatch.core.spec import describe
from sdpa_dispatch.runtime import fast_cache, key, plans
from sdpa_dispatch.selection import switches, tables
from sdpa_dispatch_kernels.call import Call, Packing
from support.programs import ROOT

QKV = ("query", "key", "value")
HALF = torch.float16
FOLDER = tempfile.TemporaryDirectory()
KEPT_OUT = "it is kept out of the fast cache"  # slower, but right


class Subclass(torch.Tensor):
    pass


class Case(NamedTuple):
    call: Call
    context: Any = contextlib.nullcontext
    is_mapped: bool = False  # the query is one of vmap's

    def then(self, function):
        with self.context():
            if not self.is_mapped:
                return function(self.call)
            found = []
            torch.vmap(lambda x: found.append(function(self.call._replace(query=x))) or x)(
                self.call.query[None]
            )
            return found[0]


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


def integers(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.int32} | options)


def case(rows=40, keys=64, dtype=torch.float32, context=contextlib.nullcontext, is_mapped=False, **changes):
    """A change to a tensor may be a function of it."""
    arguments = {
        name: zeros(2, 2, size, 8, dtype=dtype) for name, size in zip(QKV, (rows, keys, keys), strict=True)
    }
    for name, change in changes.items():
        arguments[name] = change(arguments[name]) if name in QKV and callable(change) else change
    call = with_block_mask(as_call(**arguments))
    return Case(with_recorded_mods(call) if has_mods_or_indices(call) else call, context, is_mapped)


def packed(heads=2, dim=8, tokens=80, sequences=2, max_q=40, max_k=40, is_paged=False):
    offsets = integers(sequences + 1)
    query, cache = zeros(1, heads, 1, dim).expand(-1, -1, tokens, -1), zeros(1, 2, 80, 8)
    call = Call(query, cache, cache.clone(), seqused_k=integers(2))
    packing = Packing(offsets, None if is_paged else offsets, max_q, max_k)
    return Case(call._replace(packing=packing, block_table=integers(2, 1) if is_paged else None))


@contextlib.contextmanager
def deterministic(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def with_another_flash_kernel():
    with mock.patch.object(torch.nn.attention._registry, "_FLASH_ATTENTION_IMPLS", {}):
        torch.nn.attention.register_flash_attention_impl("another", register_fn=mock.Mock)
        torch.nn.attention.activate_flash_attention_impl("another")
        try:
            yield
        finally:
            torch.nn.attention.restore_flash_attention_impl()


def shifted(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


def one_batch(tensor):
    """Its stride, which means nothing, is not aligned."""
    return tensor.as_strided((1, *tensor.shape[1:]), (7, *tensor.stride()[1:]))


@contextlib.contextmanager
def tuned_to(backend):
    """The same file each time, so that only its content differs."""
    device, path = read_device(torch.device("cpu")), Path(FOLDER.name, "table.json")
    entries = {tables.call_class(describe(case().call, device)): tables.Entry(backend, 2.0)}
    tables.save(tables.Table(device.model, entries), path, {})
    tables.load(str(path))
    with mock.patch.dict(os.environ, SDPA_TUNING=str(path)):
        yield


def learned(tensor):
    return tensor.requires_grad_()


def causal(b, h, i, j):
    return j <= i


def reading(table, twice=False):
    return lambda score, b, h, i, j: score + table[j] + (table[i] if twice else 0)


TENSOR_CHANGES = {
    "batch": lambda x: torch.cat([x, x]),
    "length": lambda x: x[:, :, :20],
    "head dim": lambda x: x[..., : x.shape[3] // 2],
    "dtype": torch.Tensor.double,
    "device": lambda x: x.to("meta"),
    "type": lambda x: x.as_subclass(Subclass),
    "last stride": lambda x: x.mT.contiguous().mT,
    "gradient": lambda x: x.clone().requires_grad_(),
}
KEYWORDS = {
    "seqused_k": {"seqused_k": integers(2)},
    "alibi_slopes": {"alibi_slopes": zeros(2)},
    "sinks": {"sinks": zeros(2)},
    "key_indices": {"key_indices": integers(2, 1, 40, 3)},
    "score_mod": {"score_mod": reading(zeros(64))},
    "mask_mod": {"mask_mod": causal},
    "block_mask": {"attn_mask": create_block_mask(causal, 1, 1, 40, 64, "cpu")},
}
MASK = zeros(2, 2, 40, 64)
TORCHS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
TORCHS += (SDPBackend.OVERRIDEABLE, SDPBackend.MATH)
STATES = {
    "our switches": lambda: sd.sdpa_kernel("math"),
    "torch's order": lambda: sdpa_kernel(list(reversed(TORCHS)), set_priority=True),
    "determinism": deterministic,
    "forward mode": forward_ad.dual_level,
    "a dispatch mode": lambda: FlopCounterMode(display=False),
    "SDPA_BACKENDS": lambda: mock.patch.dict(os.environ, SDPA_BACKENDS="math"),
    "SDPA_TUNING": lambda: mock.patch.dict(
        os.environ, SDPA_TUNING=str(ROOT / "tests/fixtures/tuning-v1.json")
    ),
}


def state_pairs():
    yield from ((name, case(), case(context=context)) for name, context in STATES.items())
    for backend in TORCHS:
        others = functools.partial(sdpa_kernel, [each for each in TORCHS if each != backend])
        yield f"torch's {backend.name}", case(), case(context=others)
    yield "torch's flash kernel", case(dtype=HALF), case(dtype=HALF, context=with_another_flash_kernel)
    yield "warn_only", case(context=deterministic), case(context=lambda: deterministic(warn_only=True))
    yield "a rewritten table", case(context=lambda: tuned_to("cpu")), case(context=lambda: tuned_to("tiled"))
    yield "grad mode", case(query=learned), case(query=learned, context=torch.no_grad)
    yield "vmap", case(), case(is_mapped=True)
    same = {"score_mod": lambda s, *_: s}
    yield "a function under vmap", case(**same), case(**same, is_mapped=True)
    yield "a gradient inside vmap", case(is_mapped=True), case(query=learned, is_mapped=True)


def operand_pairs():
    narrow = TENSOR_CHANGES["head dim"]
    for what, change in TENSOR_CHANGES.items():
        yield from ((f"{name}'s {what}", case(), case(**{name: change})) for name in QKV)
        yield f"the mask's {what}", case(attn_mask=MASK), case(attn_mask=change(MASK))
        if what in ("batch", "length", "head dim"):
            yield f"key's and value's {what}", case(), case(key=change, value=change)
            yield (
                f"a narrow value's {what}",
                case(value=narrow),
                case(value=change(narrow(case().call.value))),
            )
    yield "every batch", case(), case(**dict.fromkeys(QKV, TENSOR_CHANGES["batch"]))
    yield "which is strided", *(case(**{name: TENSOR_CHANGES["last stride"]}) for name in ("key", "value"))
    yield "key length", case(dtype=HALF, query=learned), case(keys=65, dtype=HALF, query=learned)
    yield "key length in decode", case(rows=1, keys=2), case(rows=1, keys=2**17)
    yield "key length in a decode that trains", *(case(2, keys, HALF, query=learned) for keys in (64, 65))
    yield "a mask", case(), case(attn_mask=MASK)
    yield "a bool mask", case(attn_mask=MASK), case(attn_mask=MASK.bool())
    for name in ("key", "value"):
        codes = (functools.partial(sd.quantize, kind=kind) for kind in ("int8", "uint4"))
        yield f"{name}'s codes", *(case(dtype=HALF, **{name: each}) for each in codes)


def placement_pairs():
    """Without repairs a plan minds addresses, as it does on a GPU."""
    usual = {"dtype": HALF, "context": lambda: sd.sdpa_kernel("math", repair=False)}
    odd = usual | dict.fromkeys(QKV, one_batch)
    for name in QKV:
        for what, change in (("alignment", shifted), ("device", TENSOR_CHANGES["device"])):
            yield f"{name}'s {what} in half precision", case(**usual), case(**usual | {name: change})
            changed = one_batch(change(getattr(case(**usual).call, name)))
            yield f"{name}'s {what} beside an odd stride", case(**odd), case(**odd | {name: changed})


def keyword_pairs():
    yield "options", case(), case(softcap=2.0)
    for name, keyword in KEYWORDS.items():
        yield name, case(), case(**keyword)
        other = KEYWORDS["alibi_slopes" if name == "sinks" else "sinks"]
        yield f"{name} beside another keyword", case(**other), case(**other, **keyword)
    yield "which keyword", case(sinks=zeros(2)), case(alibi_slopes=zeros(2))
    sinks = {
        "shape": zeros(3),
        "dtype": integers(2),
        "device": zeros(2, device="meta"),
        "gradient": learned(zeros(2)),
    }
    yield from (
        (f"the sinks' {what}", case(sinks=zeros(2)), case(sinks=each)) for what, each in sinks.items()
    )
    table = learned(zeros(64))
    yield "a learned table", case(score_mod=reading(zeros(64))), case(score_mod=reading(table))
    yield "a table read twice", case(score_mod=reading(table)), case(score_mod=reading(table, twice=True))
    for what, other in (
        ("an unfused operation", lambda s, *_: s.sin()),
        ("a vector", lambda s, *_: torch.stack([s, s]).sum()),
    ):
        yield what, case(score_mod=lambda s, *_: s), case(score_mod=other)


def packed_pairs():
    call = packed().call._replace(seqused_k=None)
    yield "packing", Case(call._replace(packing=None)), Case(call)
    yield "pages", packed(), packed(is_paged=True)
    yield "packed decode", packed(max_q=32), packed(max_q=33)
    changes = {"heads": 3, "dim": 4, "tokens": 2**32, "sequences": 3, "max_q": 2**12, "max_k": 2**12}
    yield from ((f"packed {name}", packed(), packed(**{name: size})) for name, size in changes.items())


PAIRS = {
    difference: pair
    for make in (state_pairs, operand_pairs, placement_pairs, keyword_pairs, packed_pairs)
    for difference, *pair in make()
}


def needs(call):
    """All that a plan made afresh would hold: its verdicts here and on a GPU, its tiles and its wrapper."""
    try:
        decisions = [plans.explain(call, device) for device in (None, PROFILES["h100"])]
    except (sd.InvalidArgumentError, RuntimeError) as error:
        return str(error)
    spec = decisions[1].spec
    verdicts = [(each.order, each.rejections, each.repairs, each.tuning) for each in decisions]
    operands = [each and each._replace(shape=()) for each in (*spec.operands.values(), spec.mask)]
    return verdicts, tables.call_class(spec), operands, spec.gradients, spec.traced, spec.transformed


def is_plain(call, plan):
    has_plain_types = all(type(each) is torch.Tensor for each in call.qkv)
    return plan is not None and plan.suits_fast_cache and has_plain_types and not call.extras


def plan_of(call):
    """Remembers it as `plans.run` would."""
    try:
        plan = plans.plan_for(call)
    except (sd.InvalidArgumentError, sd.NoBackendError):
        return None
    if is_plain(call, plan):
        fast_cache.remember(call, plan.run, switches.revision)
    return plan


def mix_up(first, second):
    """What goes wrong when the second call follows the first, if anything does."""
    plans.clear()
    earlier = first.then(plan_of)
    # The entry asks the fast cache before it moves a block mask out of `attn_mask`.
    if second.call.block_mask is None and second.then(fast_cache.runner_for):
        return "the fast cache gives it the earlier call's plan"
    plan = second.then(plan_of)
    if plan is not None and plan is earlier:
        return "it gets the earlier call's plan"
    if is_plain(second.call, plan):
        return None if second.then(fast_cache.runner_for) is plan.run else KEPT_OUT
    return None


@pytest.mark.parametrize("name", PAIRS)
def test_calls_that_need_different_plans_get_them(name):
    first, second = PAIRS[name]
    assert first.then(needs) != second.then(needs)
    assert {mix_up(first, second), mix_up(second, first)} <= {None, KEPT_OUT}


def fields_of(node):
    """The members of each tuple that goes into a key."""
    if isinstance(node, ast.ExceptHandler):
        return
    if isinstance(node, ast.AnnAssign):
        node = node.value
    if isinstance(node, ast.Assign) and re.fullmatch(
        r".*,.*|strides|offsets|key", ast.unparse(node.targets[0])
    ):
        return  # These only name what the fields are made of.
    if isinstance(node, (ast.Tuple, ast.List)):
        yield from ((node.elts, index) for index in range(len(node.elts)))
    for child in ast.iter_child_nodes(node):
        yield from fields_of(child)


def mutants():
    parts = (key.key_of, key._placement, key._mask, key._keyword, key._packing, _compat.torch_state)
    for function in (*parts, plans.plan_for, fast_cache._unguarded_key):
        tree = ast.parse("from __future__ import annotations\n" + inspect.getsource(function))
        for members, index in [each for line in tree.body[1].body for each in fields_of(line)]:
            field, members[index] = members[index], ast.Constant(None)
            scope = {}
            exec(ast.unparse(tree), scope)
            members[index] = field
            name = f"{function.__name__}: {ast.unparse(field)[:60]}"
            yield pytest.param(function, scope[function.__name__].__code__, id=name)


@functools.cache
def with_whole_keys():
    """Each pair in each order, with its outcome."""
    return [(each, mix_up(*each)) for pair in PAIRS.values() for each in (pair, pair[::-1])]


@pytest.mark.parametrize(("function", "code"), list(mutants()))
def test_a_key_without_one_of_its_fields_mixes_up_a_pair(function, code, monkeypatch, request):
    request.addfinalizer(plans.clear)
    usual = with_whole_keys()
    monkeypatch.setattr(function, "__code__", code)
    assert any(mix_up(*pair) not in (None, outcome) for pair, outcome in usual), (
        "this field is not needed, or no pair differs in it"
    )
