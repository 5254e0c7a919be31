import pytest
import torch

import sdpa_dispatch as sd


def merged(query, key, value, mask, sinks):
    parts = [
        sd.scaled_dot_product_attention(
            query,
            key[:, :, span],
            value[:, :, span],
            mask[:, span],
            return_lse=True,
            sinks=None if span.start else sinks,
        )
        for span in (slice(0, 2), slice(2, 3), slice(3, 9))
    ]
    return sd.merge_attention(*zip(*parts, strict=True))


@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_merge_equals_attention_over_all_keys(has_sinks):
    inputs = [torch.randn(1, 2, length, 4, dtype=torch.float64, requires_grad=True) for length in (5, 9, 9)]
    sinks = torch.randn(2, dtype=torch.float64) if has_sinks else None
    mask = torch.rand(5, 9) < 0.7
    mask[0], mask[1, :3] = False, False
    got = merged(*inputs, mask, sinks)
    expected = sd.scaled_dot_product_attention(*inputs, mask, sinks=sinks, return_lse=True)
    torch.testing.assert_close(got, expected)
    upstream = [torch.randn_like(each) for each in got]
    torch.testing.assert_close(
        torch.autograd.grad(got, inputs, upstream), torch.autograd.grad(expected, inputs, upstream)
    )


@pytest.mark.parametrize(
    ("outputs", "lses", "message"),
    [
        ([], [], "at least 1"),
        ([torch.zeros(3, 4)] * 2, [torch.zeros(3)], "got 2 and 1"),
        ([torch.zeros(3, 4), torch.zeros(2, 4)], [torch.zeros(3)] * 2, r"outputs\[1\] is \(2, 4\)"),
        ([torch.zeros(3, 4)], [torch.zeros(3, 1)], r"lses\[0\] is \(3, 1\).*must be \(3,\)"),
    ],
)
def test_parts_that_do_not_fit(outputs, lses, message):
    with pytest.raises(RuntimeError, match=message):
        sd.merge_attention(outputs, lses)


@pytest.mark.parametrize("rows", [8, 5])
def test_packed_results_merge_when_they_are_called_so(rows):
    query, (key, value) = torch.randn(rows, 8, 16), torch.randn(2, 12, 8, 16)

    def attend(keys):
        offsets = [torch.tensor([0, length]) for length in (rows, len(key[keys]))]
        return sd.varlen_attn(query, key[keys], value[keys], *offsets, rows, 12, return_lse=True)

    outputs, lses = zip(attend(slice(0, 7)), attend(slice(7, 12)), strict=True)
    torch.testing.assert_close(sd.merge_attention(outputs, lses, packed=True), attend(slice(0, 12)))
    with pytest.raises(sd.InvalidArgumentError, match="pass packed=True"):
        sd.merge_attention(outputs, lses)
    by_head = [each.transpose(0, 1) for each in outputs]
    torch.testing.assert_close(
        sd.merge_attention(by_head, lses, packed=False)[0].transpose(0, 1), attend(slice(0, 12))[0]
    )
