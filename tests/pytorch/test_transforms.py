"""torch.func, forward mode and higher orders, each against the same transform of the reference."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from sdpa_dispatch.diagnostics.accuracy import share_of_bound
from support import reference
from support.conformance import EXACT, RUNNABLE, assert_close, device_of, usual_dtype

OPTIONS = {"is_causal": True, "enable_gqa": True}


def ours(query, key, value, attn_mask=None, **keywords):
    return sd.scaled_dot_product_attention(query, key, value, attn_mask, **OPTIONS, **keywords)


def defined(query, key, value, attn_mask=None, **keywords):
    return reference.attention(query, key, value, attn_mask, **OPTIONS, **keywords)[0].to(query.dtype)


def inputs(*front, dtype=torch.float64, device="cpu"):
    return tuple(
        torch.randn(*front, 2, *shape).to(device, dtype) for shape in ((4, 3, 8), (2, 5, 8), (2, 5, 8))
    )


def loss(attend):
    return lambda *tensors: attend(*tensors).double().sin().sum()


def gradients(attend):
    return func.grad(loss(attend), (0, 1, 2))


def penalty(attend):
    def second_order(*tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        first = torch.autograd.grad(loss(attend)(*leaves), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.double().square().sum() for each in first), leaves)

    return second_order


def dual(attend):
    def tangent(query, *others):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attend(forward_ad.make_dual(query, query.cos()), *others)).tangent

    return tangent


# Each has the leading dimensions that it maps over.
REVERSE = {
    "vmap": ((3,), func.vmap),
    "vmap of the query alone": ((3,), lambda f: lambda q, k, v: func.vmap(f, (0, None, None))(q, k[0], v[0])),
    "vmap of an inner dimension": (
        (3,),
        lambda f: lambda *x: func.vmap(f, -1)(*(t.movedim(0, -1) for t in x)),
    ),
    "vmap of vmap": ((2, 3), lambda f: func.vmap(func.vmap(f))),
    "grad": ((), gradients),
    "vmap of grad": ((3,), lambda f: func.vmap(gradients(f))),
    "grad of vmap": ((3,), lambda f: gradients(func.vmap(f))),
    "jacrev": ((), lambda f: func.jacrev(lambda *x: f(*x)[0, 0, -1, :3], (0, 1, 2))),
    "grad of grad": ((), lambda f: func.grad(lambda *x: gradients(f)(*x)[1].double().square().sum())),
    "create_graph": ((), penalty),
}
FORWARD = {
    "jvp": ((), lambda f: lambda *x: func.jvp(f, x, tuple(each.cos() for each in x))),
    "jacfwd": ((), lambda f: func.jacfwd(f, 1)),
    "hessian": ((), lambda f: func.hessian(loss(f))),
    "dual tensors": ((), dual),
}


@pytest.mark.parametrize("name", [*REVERSE, *FORWARD])
def test_with_default_settings(name):
    front, transform = (REVERSE | FORWARD)[name]
    tensors = inputs(*front)
    with sd.record() as calls:
        torch.testing.assert_close(transform(ours)(*tensors), transform(defined)(*tensors))
    assert [call.backend.value for call in calls] == ["math" if name in FORWARD else "cpu"]


def assert_within_bound(backend, transform, front=()):
    """The yardstick is the same transform of plain attention. An error of 5% must not pass."""
    dtype = usual_dtype(backend)
    tensors = inputs(*front, dtype=dtype, device=device_of(backend))
    with sd.sdpa_kernel(backend):
        got = transform(ours)(*tensors)
    exact = transform(defined)(*(each.double() for each in tensors))
    plain = transform(functools.partial(defined, dtype=dtype))(*tensors)
    for own, *yardsticks in zip(
        *([x] if torch.is_tensor(x) else x for x in (got, exact, plain)), strict=True
    ):
        assert_close("gradient", own, *yardsticks, dtype)
        assert share_of_bound("gradient", 1.05 * own, *yardsticks, dtype) > 1


@pytest.mark.parametrize("name", REVERSE)
@pytest.mark.parametrize("backend", ["flash", "efficient", "hopper"])
def test_on_the_triton_kernels(backend, name):
    front, transform = REVERSE[name]
    assert_within_bound(backend, transform, front)


@pytest.mark.parametrize("backend", sorted(set(RUNNABLE) - set(EXACT)))
def test_create_graph_on_torchs_kernels(backend):
    assert_within_bound(backend, penalty)


@pytest.mark.parametrize("mapped", ["attn_mask", "sinks", "seqused_k", "alibi_slopes", "query"])
def test_per_sample_gradients_with_keywords(mapped):
    query, key, value = inputs()
    arguments = {
        "query": query,
        "attn_mask": torch.randn(1, 4, 3, 5, dtype=torch.float64),
        "sinks": torch.randn(4, dtype=torch.float64),
        "seqused_k": torch.tensor([5, 3]),
        "alibi_slopes": torch.rand(4, dtype=torch.float64),
    }
    arguments[mapped] = torch.stack([arguments[mapped], arguments[mapped].flip(-1)])

    def per_sample(attend):
        def total(query, attn_mask, sinks, seqused_k, alibi_slopes):
            keywords = {"sinks": sinks, "seqused_k": seqused_k, "alibi_slopes": alibi_slopes}
            return attend(query, key, value, attn_mask, **keywords).sin().sum()

        dims = tuple(0 if name == mapped else None for name in arguments)
        return func.vmap(func.grad(total, (0, 1, 2)), dims)(*arguments.values())

    with sd.sdpa_kernel("cpu"):
        torch.testing.assert_close(per_sample(ours), per_sample(defined))


@pytest.mark.parametrize("backend", ["math", "cpu"])
def test_dropout_follows_vmaps_randomness(backend):
    tensors = [tensor.expand(2, *tensor.shape) for tensor in inputs()]
    drop = functools.partial(ours, dropout_p=0.5)
    with sd.sdpa_kernel(backend):
        assert torch.equal(*func.vmap(drop, randomness="same")(*tensors))
        assert not torch.equal(*func.vmap(drop, randomness="different")(*tensors))
        with pytest.raises(RuntimeError, match="randomness"):
            func.vmap(drop)(*tensors)


@pytest.mark.parametrize("backend", ["math", "cpu"])
@pytest.mark.parametrize("keywords", [{}, {"softcap": 2.0, "window_size": (1, 0), "dropout_p": 0.25}])
def test_gradcheck_and_gradgradcheck(backend, keywords):
    def attend(query, key, value, attn_mask, sinks):
        torch.manual_seed(0)
        return ours(query, key, value, attn_mask, sinks=sinks, return_lse=True, **keywords)

    shapes = ((1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 3), (3, 4), (2,))
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    with sd.sdpa_kernel(backend):
        assert torch.autograd.gradcheck(attend, leaves, check_forward_ad=backend == "math")
        assert torch.autograd.gradgradcheck(attend, leaves)


def test_batched_upstream_gradients():
    leaves = [tensor.requires_grad_() for tensor in inputs()]
    upstream = torch.randn(3, *leaves[0].shape, dtype=torch.float64)
    got, expected = (
        torch.autograd.grad(attend(*leaves), leaves, upstream, is_grads_batched=True)
        for attend in (ours, defined)
    )
    torch.testing.assert_close(got, expected)


def test_transforms_inside_a_compiled_function():
    torch._dynamo.reset()
    tensors = inputs(3)
    compiled = torch.compile(func.vmap(gradients(ours)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), func.vmap(gradients(defined))(*tensors))


def test_first_order_transforms_keep_linear_memory():
    tensors = [torch.randn(2, 1, 1, 4096, 8) for _ in range(3)]
    one_matrix = 4096 * 4096 * 4
    assert peak_bytes(lambda: func.vmap(gradients(ours))(*tensors), "cpu") < one_matrix / 4


@pytest.mark.parametrize("backend", ["cpu", "native", "tiled"])
def test_a_vectorized_jacobian_can_be_differentiated(backend):
    def penalty_gradient(name):
        torch.manual_seed(0)
        query, key = (torch.randn(1, 2, 4, 8, dtype=torch.float64, requires_grad=True) for _ in range(2))
        with sd.sdpa_kernel(name):
            jacobian = torch.autograd.functional.jacobian(
                lambda query: sd.scaled_dot_product_attention(query, key, key, is_causal=True),
                query,
                create_graph=True,
                vectorize=True,
            )
        return torch.autograd.grad(jacobian.square().sum(), (query, key))

    torch.testing.assert_close(penalty_gradient(backend), penalty_gradient("math"))


@pytest.mark.parametrize("is_batched", [False, True])
def test_two_derivatives_of_a_captured_tensor(is_batched):
    def derivatives(name):
        torch.manual_seed(0)
        query, table = (
            torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 1, 4, 8), 4)
        )
        keywords = {"score_mod": lambda s, b, h, i, j: s * table[j], "seqused_k": torch.tensor([4, 2])}
        with sd.sdpa_kernel(name):
            out = sd.scaled_dot_product_attention(query, query, query, **keywords)
        upstream = torch.randn(*[3] * is_batched, *out.shape, dtype=out.dtype)
        gradient = functools.partial(torch.autograd.grad, out, table, upstream, is_grads_batched=is_batched)
        first, (with_graph,) = gradient(retain_graph=True), gradient(create_graph=True)
        return first, torch.autograd.grad(with_graph.square().sum(), (table, query))

    torch.testing.assert_close(derivatives("tiled"), derivatives("math"))
