"""The dropout pattern that all our backends share: a hash of the seed and of each score's head, row and key."""

from collections.abc import Callable

from .problem import Problem
from .vector.ir import I32, Value, where

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x7FEB352D, 0x846CA68B


def _hash32(words: Value) -> Value:
    words = (words ^ words.shift_in_zeros(16)) * _FIRST_MULTIPLIER
    words = (words ^ words.shift_in_zeros(15)) * _SECOND_MULTIPLIER
    return words ^ words.shift_in_zeros(16)


def row_seeds(problem: Problem, flat_head: Value, token: Value) -> tuple[Value, Value]:
    """A row's hash, and the seed for its head's key hashes."""
    flat_head = flat_head + problem.integer("first_flat_head")
    row_seed, key_seed = (
        _hash32((flat_head ^ problem.integer(name)).to(I32)) for name in ("seed_0", "seed_1")
    )
    return _hash32(row_seed ^ token), key_seed


def of_rows(problem: Problem, row_hash: Value, key_seed: Value) -> Callable[..., list[Value]]:
    """Returns a function of key positions and vectors, which applies those keys' dropout to each vector."""
    if not problem.variant.has_dropout:
        return lambda keys, *vectors: list(vectors)
    threshold, factor = problem.integer("dropout_threshold"), problem.real("dropout_scale")

    def dropped(keys: Value, *vectors: Value) -> list[Value]:
        words = (row_hash ^ _hash32(key_seed ^ keys)) * _FIRST_MULTIPLIER
        is_kept = (words ^ (words >> 15)) * _SECOND_MULTIPLIER >= threshold
        return [where(is_kept, vector * factor, 0) for vector in vectors]

    return dropped
