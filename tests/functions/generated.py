"""Seeded functions, as source text. A step, such as `round`, never gets a value that rounding could tip over it."""

# ruff: noqa: E501

import torch
import torch.nn.functional as F

TEMPLATES = {
    "int": [
        "({int} + {int})", "({int} - {int})", "({int} * {int})", "({int} - 3)", "(7 - {int})", "(-{int})", "{int}.abs()",
        "({int} // 3)", "({int} // -2)", "({int} % 5)", "({int} % -4)", "({int} // ({int}.abs().long() + 1))",
        "torch.div({int}, 3, rounding_mode='trunc')", "torch.fmod({int}, 4)", "({int} & {int})", "({int} | 5)",
        "({int} ^ {int})", "(~{int})", "({int} << 2)", "({int} >> ({int} & 3))", "{int}.clamp(-4, 6)", "{int}.sign()",
        "torch.maximum({int}, {int})", "torch.min({int}, {int})", "torch.where({bool}, {int}, {int})", "({int} ** 2)",
        "(2 ** ({int} & 7))", "{int}.int()", "{int}.to(torch.int8)", "{bool}.long()", "({int} + {bool})",
        "({int} * 2**40 % 11)", "({int} * 2654435761 >> 7 & 15)", "ids[{index}]", "small[{index}]", "{exact}.long()",
        "(level[{index}] - torch.tensor(2))", "(level[{index}] - 2).long()", "({int} + torch.tensor(3, dtype=torch.int16))",
    ],
    "index": ["i", "j", "(i - j)", "({int}.long() % 16)", "{int}.long().clamp(-16, 15)", "(j - 16)"],
    "bool": [
        "({int} < {int})", "({int} >= 2)", "({int} == {int})", "({int} != 1)", "({exact} > 0.5)", "({exact} <= {int})",
        "({bool} & {bool})", "({bool} | {bool})", "({bool} ^ {bool})", "(~{bool})", "flags[{index}]", "{int}.bool()",
        "torch.logical_and({int}, {bool})", "torch.logical_not({int})", "({bool} == {bool})", "({bool} * {bool})",
        "({bool} & b.new_ones((), dtype=torch.bool))", "(level[{index}] < 3)", "torch.where({bool}, {bool}, {bool})",
    ],
    "exact": [
        "({int} / 4)", "({int} * 0.5)", "{exact}.floor()", "{exact}.ceil()", "{exact}.round()", "{exact}.trunc()",
        "{int}.float()", "({exact} - 0.25)", "halves[{index}].float()", "(halves[{index}] * {int}).float()",
        "({int} * halves[h] + 1).float()", "torch.log2(({int} & 15) + 1).floor()",
    ],
    "float": [
        "({float} + {float})", "({float} - {float})", "({float} * {float})", "({float} * 0.3)", "(1.5 - {float})",
        "({float} / (1 + {float} ** 2))", "(-{float})", "{float}.abs()", "{float}.tanh()", "{float}.sigmoid()",
        "{float}.tanh().exp()", "torch.exp2({float}.tanh())", "{float}.tanh().expm1()", "{float}.abs().log1p()",
        "(1 + {float} ** 2).log()", "(2 + {float}.tanh()).log10()", "(1 + {float} ** 2).sqrt()", "(1 + {float} ** 2).rsqrt()",
        "((2 + {float}.tanh()) ** 1.7)", "((2 + {float}.tanh()) ** {float}.tanh())", "(1.5 ** {float}.tanh())",
        "((2 + {float}.tanh()) ** -2)", "torch.where({bool}, {float}, {float})", "torch.where({bool}, {float}, 0.5)",
        "{float}.masked_fill({bool}, -1.0)", "torch.maximum({float}, weight)", "{float}.clamp(-0.7, 0.9)",
        "{float}.clamp(min=-0.3)", "F.relu({float})", "F.silu({float})", "F.softplus({float})", "F.leaky_relu({float})",
        "torch.add({float}, {float}, alpha=0.5)", "torch.lerp({float}.float(), weight, 0.3)", "{float}.detach()",
        "{float}.double()", "{float}.square().tanh()", "table[h, {index}]", "table[h][{index}]", "table[1, {index}]",
        "table.exp()[{index} % 2, j]", "table.T[{index}, h]", "({float} * weight)", "({float} + {exact}.tanh())",
        "({float} * {bool})", "F.embedding({index} % 16, table.T)[h]", "(s * {float})", "(s + {float})",
    ],
}  # fmt: skip
LEAVES = {
    "int": ["b", "h", "i", "j", "i", "j", "(i - j)"],
    "index": ["i", "j"],
    "bool": ["(i >= j)", "(j % 2 == 0)", "flags[j]"],
    "exact": ["(i / 2)", "(j - 2.5)"],
    "float": ["s", "s", "weight", "table[h, j]", "table[b, i]", "(j / 8)"],
}


class _Operands(dict):
    def __init__(self, random, depth):
        self.random, self.depth = random, depth

    def __missing__(self, kind):
        return expression(self.random, kind, self.depth)


def expression(random, kind, depth):
    if depth == 0:
        return random.choice(LEAVES[kind])
    return random.choice(TEMPLATES[kind]).format_map(_Operands(random, depth - 1))


def captured():
    return {
        "table": torch.randn(2, 16, requires_grad=True),
        "weight": torch.randn((), requires_grad=True),
        "ids": torch.randint(-9, 9, (16,)),
        "small": torch.randint(-9, 9, (32,), dtype=torch.int16)[::2],
        "level": torch.randint(0, 5, (16,), dtype=torch.uint8),
        "flags": torch.rand(16) < 0.6,
        "halves": torch.randn(16).bfloat16(),
    }


def functions(random, tensors):
    """Returns a `score_mod` and a `mask_mod`, and their text."""
    terms = " + ".join(f"({expression(random, 'float', 3)}).tanh()" for _ in range(3))
    text = f"lambda s, b, h, i, j: s + {terms}, lambda b, h, i, j: {expression(random, 'bool', 4)} | (j % 3 == 0)"
    return *eval(text, {"torch": torch, "F": F, **tensors}), text
