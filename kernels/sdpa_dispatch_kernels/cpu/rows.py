"""The query rows of a task.

The query heads that share a KV head are packed into one list of rows, token by token. So K and V are read once for the
group, and a causal edge cuts through few tokens.
"""

import math

from . import dropout
from .problem import Problem, Sequence, Span, View
from .vector import formats, ir
from .vector.ir import I32, I64, Number, Value, Variable, loop, minimum, when, where
from .vector.memory import Buffer, Pointer, Scratch


def count_blocks(problem: Problem, sequence: Sequence, block_rows: Number) -> Value:
    """With `key_indices` each token has its own keys, so a block never spans two tokens."""
    if problem.variant.has_key_indices:
        return sequence.rows * ir.ceil_div(problem.group, block_rows)
    return ir.ceil_div(sequence.rows * problem.group, block_rows)


def block_span(problem: Problem, sequence: Sequence, block_rows: Number, block: Value) -> Span:
    if problem.variant.has_key_indices:
        blocks_per_token = ir.ceil_div(problem.group, block_rows)
        token_start = block // blocks_per_token * problem.group
        start, end = token_start + block % blocks_per_token * block_rows, token_start + problem.group
    else:
        start, end = block * block_rows, sequence.rows * problem.group
    return Span(start, minimum(start + block_rows, end))


class Rows:
    """Each row's position, head, sink, slope and dropout seeds, in buffers that can be read a vector at a time.

    The block is the same span of rows in one or more neighbouring KV heads. Its last row is repeated to fill
    its vector.
    """

    def __init__(
        self,
        problem: Problem,
        scratch: Scratch,
        capacity: int,
        sequence: Sequence,
        kv_head: Value,
        span: Span,
        kv_heads: Number = 1,
    ) -> None:
        self.problem, self.sequence, self.kv_head, self.kv_heads = problem, sequence, kv_head, kv_heads
        self.first, self._rows_per_kv_head, self.count = span.start, span.length, span.length * kv_heads
        capacity += problem.lanes
        self.positions, self.heads = (scratch.allocate(I32, capacity) for _ in range(2))
        self.sinks, self.slopes = (scratch.allocate(problem.acc_type, capacity) for _ in range(2))
        self.row_hashes, self.key_seeds = (scratch.allocate(I32, capacity) for _ in range(2))

        sinks, slopes = (problem.tensor(name, problem.acc_dtype) for name in ("sinks", "alibi_slopes"))
        first_token, first_head_in_group = span.start // problem.group, span.start % problem.group
        for head_offset in loop(0, kv_heads):
            token, head_in_group = Variable(first_token), Variable(first_head_in_group)
            for row in loop(head_offset * span.length, (head_offset + 1) * span.length):
                head = (kv_head + head_offset) * problem.group + head_in_group.value
                self.positions[row], self.heads[row] = token.value + sequence.q_offset, head
                self.sinks[row] = ir.constant(-math.inf, problem.acc_type)
                with when(sinks.is_given):
                    self.sinks[row] = sinks.at(head).load()
                if problem.variant.has_alibi:
                    self.slopes[row] = slopes.at(sequence.number, head).load()
                if problem.variant.has_dropout:
                    flat_head = sequence.number * problem.heads + head
                    self.row_hashes[row], self.key_seeds[row] = dropout.row_seeds(
                        problem, flat_head, token.value
                    )
                ends_group = head_in_group.value + 1 == problem.group
                token.value += ends_group
                head_in_group.value = where(ends_group, 0, head_in_group.value + 1)
        for each in (self.positions, self.heads, self.sinks, self.slopes, self.row_hashes, self.key_seeds):
            each[self.count] = ir.splat(each.scalar(self.count - 1), problem.lanes)

    def of_kv_head(self, head_offset: Number) -> Span:
        """The rows of the block's first KV head, or of a later one."""
        return Span(head_offset * self._rows_per_kv_head, (head_offset + 1) * self._rows_per_kv_head)

    def position(self, row: Number) -> Value:
        return self.positions.scalar(row).to(I64)

    def token(self, row: Number) -> Value:
        return self.position(row) - self.sequence.q_offset

    def visible_keys(self, first: Number, stop: Number) -> Span:
        return self.problem.visible_keys(self.sequence, self.position(first), self.position(stop - 1))

    def of(self, tensor: View, row: Number) -> Pointer:
        """Where a row starts in a tensor of (batch, head, row, ...)."""
        head = self.heads.scalar(row).to(I64)
        return tensor.at(self.sequence.batch, head, self.sequence.first_row + self.token(row))

    def load(self, lines: Buffer, tensor: View, dim: int, span: Span, factor: Value | None = None) -> None:
        """Copies these rows of `tensor` into `lines`, converted, and scaled by `factor`."""
        for row in loop(*span):
            source, line = self.of(tensor, row), lines.at(row - span.start, 0)
            for channel, count in ir.chunks(dim, lines.lanes, unroll=4):
                elements = formats.read(source + channel, tensor.dtype, count, lines.lanes)
                line[channel] = elements if factor is None else elements * factor

    def store(self, tensor: View, dim: int, row: Number, line: Buffer, factor: Value) -> None:
        target = self.of(tensor, row)
        for channel, count in ir.chunks(dim, line.lanes, unroll=4):
            formats.write(target + channel, tensor.dtype, count, line[channel] * factor)
