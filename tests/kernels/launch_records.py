"""What reaches the driver's launcher, directly and through `JITFunction.run`. Needs Triton's compiler."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import triton
import variants
from codes import Codes
from triton.runtime.jit import JITFunction

from sdpa_dispatch_kernels.call import Call, Options, Packing, Wanted
from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash
from sdpa_dispatch_kernels.tiles import Gpu
from support.stand_in_driver import ARCHITECTURES, standing_in_for


def _comparable(argument):
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.data_ptr()
    return tuple(map(_comparable, argument)) if isinstance(argument, tuple) else repr(argument)


def _without_hooks(arguments):
    return arguments[:6] + arguments[9:]


class _Uncompiled:
    """Stands for a compiled kernel. Its handle is Triton's own key for it."""

    packed_metadata = None

    def __init__(self, function, launches):
        self.function, self._launches = function, launches

    def launch_metadata(self, grid, stream, *arguments):
        return None

    def run(self, *arguments):
        self._launches.append(_comparable(_without_hooks(arguments)))


@contextlib.contextmanager
def _without_compiling(architecture):
    """Yields the list of all launches, and the list of those that went through Triton."""
    launches, ordinary = [], []

    def stand_in(function, key, *_):
        ordinary.append(function.__name__)
        return _Uncompiled((function.__name__, key), launches)

    with (
        standing_in_for(architecture),
        mock.patch.object(JITFunction, "_do_compile", stand_in),
        # Kernels that other tests compiled would be found in Triton's cache.
        mock.patch.object(
            triton.runtime.driver.active, "get_current_device", lambda: "uncompiled " + architecture
        ),
    ):
        yield launches, ordinary


class _Draw:
    """Each choice follows from `family`, but for a few that follow from `member`. So calls of one family differ
    in little, which is where a key that misses something shows."""

    def __init__(self, family, member):
        self._family, self._member = family, random.Random(f"{family} {member}")

    def __call__(self, name, *choices):
        if self._member.random() < 0.02:
            return self._member.choice(choices)
        usual = random.Random(f"{self._family} {name}")
        return usual.choice(choices) if usual.random() < 0.5 else choices[0]

    def tensor(self, name, shape, dtype):
        strides, step = [], 1
        for axis, size in reversed(list(enumerate(shape))):
            strides.insert(0, step)
            step = step * size + self(f"{name} gap {axis}", 0, 0, 1, 8, 16, 2**24, 2**31)
            step = min(step, 2**33)
        offset = self(f"{name} offset", 0, 1, 16)
        reach = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        storage = torch.empty(reach + self(f"{name} spare", 0, 2**31), dtype=dtype, device="meta")
        return storage.as_strided(shape, strides, offset)

    def optional(self, name, shape, *dtypes):
        dtype = self(name, None, *dtypes)
        return dtype and self.tensor(name, shape, dtype)


def _random_cache(draw, name, shape, dtype, may_quantise):
    kind = draw(name, None, "uint8", "fp8_e4m3") if may_quantise else None
    if kind is None:
        return draw.tensor(name, shape, dtype)
    scales = [draw(f"{name} scales {axis}", size, 1) for axis, size in enumerate(shape[:3])]
    scales.append(draw(f"{name} groups", 1, 2))
    return Codes(
        kind,
        draw.tensor(name, shape, torch.uint8 if kind == "uint8" else torch.float8_e4m3fn),
        draw.tensor(f"{name} scales", scales, draw(f"{name} scale type", torch.float32, dtype)),
        draw.optional(f"{name} zero points", scales, torch.float32, torch.uint8),
    )


def _random_options(draw):
    return Options(
        dropout_p=draw("dropout", 0.0, 0.5, 0.1),
        scale=draw("scale", None, 0.3, -0.3),
        left=draw("left", None, 1, 2**70),
        right=draw("right", None, 0, 16),
        bottom_right=draw("bottom right", False, True),
        softcap=draw("soft cap", None, 1.0, 30.0),
        num_splits=draw("splits", None, 1, 16),
    )


def _random_call(draw, options, masked, trains):
    batches, heads, kv_heads = draw("batches", 2, 1, 16), draw("heads", 4, 2, 16), draw("kv heads", 2, 1)
    queries, keys = draw("queries", 512, 1, 5, 33, 600), draw("keys", 1024, 1, 16, 1025, 4096)
    dim, value_dim = draw("dim", 64, 72, 256), draw("value dim", 64, 16, 256)
    dtype = draw("dtype", torch.float16, torch.bfloat16, torch.float32 if masked else torch.float16)
    indices, floats = (torch.int32, torch.int64), (torch.float32, torch.float16)
    slots, packing, table, mask = batches, None, None, None
    if masked and draw("has a mask", True, True, False):
        shape = [draw(f"mask {axis}", size, 1) for axis, size in enumerate((batches, heads, queries, keys))]
        mask = draw.tensor("mask", shape, draw("mask type", torch.bool, *floats))
    else:
        table = None if trains else draw.optional("table", (batches, draw("pages", 4, 1)), *indices)
        if (offsets := draw.optional("offsets", (batches + 1,), *indices)) is not None:
            key_offsets = draw.tensor("key offsets", (batches + 1,), draw("key offset type", *indices))
            max_q, max_k = draw("max_q", 512, 1, 2**70), draw("max_k", 1024, 1, 2**70)
            slots, packing = (
                1,
                Packing(
                    cu_seq_q=offsets,
                    cu_seq_k=key_offsets if table is None else None,
                    max_q=max_q,
                    max_k=max_k,
                ),
            )
    return Call(
        query=draw.tensor("query", (slots, heads, queries, dim), dtype),
        key=_random_cache(draw, "key", (slots, kv_heads, keys, dim), dtype, not trains),
        value=_random_cache(draw, "value", (slots, kv_heads, keys, value_dim), dtype, not trains),
        attn_mask=mask,
        options=options,
        seqused_k=draw.optional("seqused_k", (batches,), *indices),
        alibi_slopes=draw.optional("slopes", draw("slope shape", (heads,), (batches, heads)), *floats),
        sinks=draw.optional("sinks", (heads,), *floats),
        packing=packing,
        block_table=table,
        seed=draw.tensor("seed", (draw("seed words", 2, 3),), torch.int32) if options.dropout_p else None,
    )


def _run(passes, draw, options, masked, trains):
    call = _random_call(draw, options, masked, trains)
    torch.backends.cuda.matmul.fp32_precision = draw("precision", "ieee", "tf32")
    result = passes.forward(call, trains or draw("keeps stats", False, True))
    if trains:
        out, grad_out = (
            draw.tensor(name, result.out.shape, result.out.dtype) for name in ("out", "grad_out")
        )
        float_mask = call.attn_mask is not None and call.attn_mask.is_floating_point()
        wanted = Wanted(**{name: draw(f"wants {name}", True, False) for name in Wanted._fields[:4]})
        # A mask of one key has no kernel for its gradient.
        wanted = wanted._replace(attn_mask=wanted.attn_mask and float_mask and call.attn_mask.shape[3] > 1)
        grad_lse = draw.optional("grad_lse", result.lse.shape, torch.float32)
        passes.backward(call, result._replace(out=out), grad_out, grad_lse, wanted)


def disagreements(architecture, families, members):
    """The random calls whose launches differ between passes that have seen their like and fresh ones, which
    leave everything to Triton. Also the share of the former's launches that were direct."""
    gpu, wrong, total, indirect = Gpu(ARCHITECTURES[architecture].family, 132), [], 0, 0
    with _without_compiling(architecture) as (launches, ordinary):
        for family in range(families):
            masked, trains = family % 2, family // 2 % 2
            launcher = efficient if masked else flash
            warm = launcher.make_passes(gpu)
            for member in range(members):
                options = _random_options(_Draw(family, f"options of {member}"))
                launches.clear()
                _run(launcher.make_passes(gpu), _Draw(family, member), options, masked, trains)
                expected, launches[:], ordinary[:] = list(launches), [], []
                _run(warm, _Draw(family, member), options, masked, trains)
                total, indirect = total + len(launches), indirect + len(ordinary)
                if launches != expected:
                    wrong.append((family, member))
    return wrong, 1 - indirect / total


def grids_and_keys(*calls):
    """Of every launch that these variants make. Each key stands for one compilation."""
    with _without_compiling("sm_90") as (launches, _):
        for variant in calls:
            variants.run(variant, "sm_90")
    return [tuple(map(int, launch[:3])) for launch in launches], {launch[4] for launch in launches}


def launches_with_other_numbers(masked, steps):
    """A training step is repeated with a new scale, window, cap and dropout rate each time. Counts, after the
    first: its launches, those that went through Triton, new kernels, and launchers that are held."""
    launcher, gpu = efficient if masked else flash, Gpu("hopper", 132)
    query = torch.empty(1, 2, 512, 64, dtype=torch.float16, device="meta")
    mask = torch.empty(1, 1, 512, 512, dtype=torch.bool, device="meta") if masked else None
    seed = torch.empty(2, dtype=torch.int32, device="meta")

    def train(passes, step):
        options = Options(
            dropout_p=step / (steps + 1), scale=1 / step, left=step, right=step - 1, softcap=1.0 * step
        )
        call = Call(query=query, key=query, value=query, attn_mask=mask, options=options, seed=seed)
        result = passes.forward(call, True)
        passes.backward(
            call, result, result.out, None, Wanted(query=True, key=True, value=True, attn_mask=False)
        )

    with _without_compiling("sm_90") as (launches, ordinary):
        warm = launcher.make_passes(gpu)
        train(warm, 1)
        first = {launch[4] for launch in launches}
        launches[:], ordinary[:] = [], []
        for step in range(2, steps + 1):
            train(warm, step)
        counts = len(launches), len(ordinary)
        for step in (2, (steps + 1) // 2, steps):  # fresh passes leave the key to Triton
            train(launcher.make_passes(gpu), step)
    return *counts, len({launch[4] for launch in launches} - first), len(warm._launchers)


def _decode_step(keys, masked):
    query, cache = (torch.empty(1, 2, rows, 64, dtype=torch.float16, device="meta") for rows in (1, keys))
    mask = torch.empty(1, 1, 1, keys, dtype=torch.bool, device="meta") if masked else None
    return Call(query=query, key=cache, value=cache, attn_mask=mask)


def launches_of_a_growing_cache(masked, warm_up, lengths, threads):
    """After `warm_up`: how many launches there were, and how many went through Triton."""
    passes = (efficient if masked else flash).make_passes(Gpu("hopper", 132))
    with _without_compiling("sm_90") as (launches, ordinary):
        for keys in warm_up:
            passes.forward(_decode_step(keys, masked), False)
        launches[:], ordinary[:] = [], []
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda keys: passes.forward(_decode_step(keys, masked), False), lengths))
    return len(launches), len(ordinary)
