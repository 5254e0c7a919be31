"""What `kv_cache` stores, moves and refuses, with no model."""

import pytest
import torch
import transformers

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from support.conformance import checked, device_of, usual_dtype

WINDOW = 8
# Its first layer has no window, and its second has one.
CONFIG = transformers.Gemma2Config(
    num_hidden_layers=2, layer_types=["full_attention", "sliding_attention"], sliding_window=WINDOW
)
FULL = transformers.LlamaConfig(num_hidden_layers=1)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def tokens(count, batches=2, dim=64):
    return torch.randn(batches, 3, count, dim)


def rounded(x, kind):
    return sd.quantize(x, kind).dequantize() if kind else x


def attend(query, keys, values):
    sd.register_transformers()
    return transformers.AttentionInterface()["dispatch"](torch.nn.Module(), query, keys, values, None)[0]


def filled(count, config=CONFIG, **kinds):
    cache, keys = sd.kv_cache(config, **kinds), tokens(count)
    for layer in range(len(cache)):
        cache.update(keys, -keys, layer)
    return cache, keys


@pytest.mark.parametrize("kind", [None, "int8", "uint4", "fp8_e4m3"])
def test_any_steps_give_what_the_default_cache_gives(kind):
    ours, default = sd.kv_cache(CONFIG, key=kind, value=kind), transformers.DynamicCache(config=CONFIG)

    def append(count, batches):
        keys, values = tokens(count, batches), tokens(count, batches)
        for layer in range(2):
            sizes = ours.get_mask_sizes(count, layer)
            assert sizes == default.get_mask_sizes(count, layer)
            expected = default.update(rounded(keys, kind), rounded(values, kind), layer)
            for got, wanted in zip(ours.update(keys, values, layer), expected, strict=True):
                assert torch.equal(got, wanted[:, :, -sizes[0] :])

    def both(method, *arguments):
        for cache in (ours, default):
            getattr(cache, method)(*arguments)

    for count in (3, 1, 2):
        append(count, 2)
    both("crop", -4)
    for count in (300, 1, 40, 40, 40, 1):
        append(count, 2)
    both("batch_repeat_interleave", 2)
    append(1, 4)
    both("reorder_cache", torch.tensor([3, 0, 0, 1]))
    both("activate_past_recording")
    for count, rejected in ((5, 3), (100, 99), (1, 0), (4, 4)):
        append(count, 4)
        both("crop", -rejected)
    both("batch_select_indices", torch.tensor([0, 2, 3]))
    append(2, 3)
    assert ours.get_seq_length(0) == ours.get_seq_length(1) == default.get_seq_length() == 431
    ours.reset()
    default = transformers.DynamicCache(config=CONFIG)
    append(9, 1)


def test_it_appends_in_place_and_grows_in_few_steps():
    cache, moves, address = sd.kv_cache(FULL), 0, None
    for step in range(1, 2001):
        keys, _ = cache.update(*[tokens(16, 1, 2)] * 2, 0)
        moves, address = moves + (keys.data_ptr() != address), keys.data_ptr()
        assert cache.nbytes <= (16 * step * 9 / 8 + 128) * 2 * 3 * 2 * 4
    assert moves <= 40


@pytest.mark.parametrize("kind", [None, "int8"])
def test_a_step_copies_nothing(kind):
    cache, _ = filled(2048, FULL, key=kind, value=kind)
    query = torch.randn(2, 6, 1, 64)

    def step():
        return attend(query, *cache.update(tokens(1), tokens(1), 0))

    step()
    assert peak_bytes(step, "cpu") < cache.nbytes / 16


@pytest.mark.parametrize("backend", ["flash", "tiled"])
def test_other_backends_read_a_window_in_the_middle_of_its_buffer(backend):
    cache = sd.kv_cache(CONFIG, key="int8", value="uint4", group_size=32)
    query, keys = (tokens(count).to(device_of(backend), usual_dtype(backend)) for count in (1, 12))
    for new in keys.split([9, 1, 1, 1], 2):
        held = cache.update(new, -new, 1)
    with sd.sdpa_kernel(backend), checked(backend):
        got = attend(query, *held)
    torch.testing.assert_close(got, attend(query, *(each + 0 for each in held)), atol=2e-3, rtol=2e-3)


def test_int8_holds_under_a_third_of_float32():
    cache, keys = filled(8192, FULL, key="int8", value="int8")
    cache.update(tokens(1), tokens(1), 0)
    assert 2 * keys.nbytes / 4 < cache.nbytes < 2 * keys.nbytes / 3


def test_a_windowed_layer_lets_go_of_a_long_prompt_at_once():
    cache, keys = filled(4096, transformers.MistralConfig(num_hidden_layers=1, sliding_window=WINDOW))
    assert torch.equal(cache.layers[0].keys, keys[:, :, 1 - WINDOW :])
    for _ in range(300):
        assert cache.nbytes <= 2 * tokens(WINDOW + 128).nbytes
        cache.update(tokens(1), tokens(1), 0)


def test_hybrid_layers_keep_their_recurrent_state_in_step():
    layer_types = ["full_attention", "hybrid", "hybrid_sliding"]
    config = transformers.Gemma2Config(num_hidden_layers=3, layer_types=layer_types, sliding_window=WINDOW)
    keys, states, found = tokens(12), torch.randn(2, 5, 12), []
    for cache in (sd.kv_cache(config), transformers.DynamicCache(config=config)):

        def append(span, cache=cache):
            held = [cache.update(keys[:, :, span], -keys[:, :, span], layer) for layer in range(3)]
            return held + [cache.update_conv_state(states[..., span], x, conv_kernel_size=4) for x in (1, 2)]

        cache.activate_past_recording()
        append(slice(11))
        cache.crop(-2)
        cache.reorder_cache(torch.tensor([1, 0]))
        found.append((append(slice(9, 12)), cache.is_sliding, cache.get_mask_sizes(1, 2)))
    torch.testing.assert_close(*found, atol=0, rtol=0)

    cache, _ = filled(4, config)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
    assert [layer.get_seq_length() for layer in cache.layers] == [4] * 3
    cache.update_conv_state(states, 2)
    cache.reset()
    assert cache.nbytes == cache.get_seq_length(2) == 0 and not cache.has_previous_state(2)


def test_it_does_not_keep_the_models_own_tensor():
    cache, keys = filled(4)
    expected = keys.clone()
    keys.zero_()
    assert torch.equal(cache.layers[0].keys, expected)


@pytest.mark.parametrize("kind", [None, "uint8"])
def test_a_program_may_edit_a_layer(kind):
    cache, keys = filled(6, FULL, key=kind, value=kind)
    layer, kept, new = cache.layers[0], torch.tensor([0, 4, 5]), tokens(2)
    layer.keys, layer.values = keys[:, :, kept], layer.values[:, :, kept]
    layer.keys[:, :, -1:, :] = new[:, :, :1]
    got, values = cache.update(new[:, :, 1:], new[:, :, 1:], 0)
    assert torch.equal(got, rounded(torch.cat([keys[:, :, kept[:2]], new], 2), kind))
    assert values.shape == got.shape


def test_codes_are_indexed_as_a_tensor_and_not_edited_in_place():
    cache, given = filled(6, key="int4")
    keys = cache.layers[0].keys
    for index in (1, (0, slice(1, 3), -1), (..., slice(3, 9)), (0, 0, 0, 5)):
        assert torch.equal(keys[index], rounded(given, "int4")[index])
    for edit in (keys.zero_, lambda: keys[:, :, 2:].mul_(2), lambda: torch.neg(tokens(6), out=keys)):
        with pytest.raises(RuntimeError, match="would edit a quantised cache in place"):
            edit()


def test_nothing_reads_a_value_on_the_host():
    cache = sd.kv_cache(CONFIG, key="uint4", value="fp8_e4m3")
    for count in (200, 1, 1):
        for layer in range(2):
            keys, _ = cache.update(*[tokens(count).to("meta")] * 2, layer)
        cache.reorder_cache(torch.tensor([1, 0]))
    assert keys.is_meta and keys.shape == (2, 3, WINDOW, 64)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda c: c.update(tokens(1, 1), tokens(1, 1), 0), "keys of batch 2, 3 heads of 64.* got batch 1"),
        (lambda c: c.update(tokens(1, 4), tokens(1, 4), 1), "batch_repeat_interleave"),
        (lambda c: c.update(tokens(1), tokens(1).half(), 1), "values of .*float32 on cpu, and got .*float16"),
        (lambda c: c.update(tokens(1)[0], tokens(1)[0], 0), r"the model gave \(3, 1, 64\)"),
        (lambda c: c.update(tokens(1), tokens(1), 2), "has 2 layers and the model has more"),
        (
            torch.enable_grad(lambda c: c.update(tokens(1), tokens(1).requires_grad_(), 0)),
            r"no gradient can pass .* torch.no_grad\(\)",
        ),
        (lambda c: c.crop(5), "minus the number of tokens"),
        (lambda c: c.crop(-2), "window of 8 .*activate_past_recording"),
    ],
)
def test_a_refusal_changes_nothing(step, message):
    cache, keys = filled(20, value="int8")
    with pytest.raises(sd.InvalidArgumentError, match=message):
        step(cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [20, 20]
    assert torch.equal(cache.layers[0].keys, keys) and torch.equal(cache.layers[1].keys, keys[:, :, -7:])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sd.kv_cache(torch.nn.Linear(1, 1)), "takes model.config, got Linear"),
        (lambda: sd.kv_cache(FULL, key="fp8"), "unknown kind 'fp8'.*fp8_e4m3"),
        (lambda: sd.kv_cache(FULL, value=torch.int8), "unknown kind torch.int8"),
        (lambda: sd.kv_cache(FULL, group_size=32), "name a kind as key or value"),
        (lambda: sd.kv_cache(FULL, key="int8", group_size=0), "group_size takes an int of 1 or more"),
        (lambda: filled(2, key="int8", group_size=48), "divides the head dim 64, got 48"),
        (lambda: sd.kv_cache(transformers.MambaConfig()), "no layer of mamba keeps keys"),
        (lambda: sd.kv_cache(transformers.RwkvConfig()), "rwkv has a cache of its own"),
        (lambda: sd.kv_cache(transformers.DeepseekV32Config(), key="int8"), "cannot quantise"),
    ],
)
def test_refused(make, message):
    with pytest.raises(sd.InvalidArgumentError, match=message):
        make()


def test_a_layer_that_keeps_more_than_keys_stays_transformers_own():
    config = transformers.DeepseekV32Config()
    assert repr(sd.kv_cache(config).layers) == repr(transformers.DynamicCache(config=config).layers)


def test_a_kind_may_be_typed_loosely():
    assert filled(4, key=" INT8 ")[0].nbytes == filled(4, key="int8")[0].nbytes


def test_a_config_that_turns_the_cache_off_is_pointed_out():
    with pytest.warns(UserWarning, match="use_cache is False") as caught:
        sd.kv_cache(transformers.LlamaConfig(use_cache=False))
    assert caught[0].filename == __file__
