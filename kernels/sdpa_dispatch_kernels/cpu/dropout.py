"""The dropout pattern that all our backends share: a hash of the seed and of each weight's head, row and key."""

from collections.abc import Callable

from .problem import Problem
from .vector.ir import I32, Value, where

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x7FEB352D, 0x846CA68B


def _scramble(words: Value) -> Value:
    words = (words ^ words.shift_in_zeros(16)) * _FIRST_MULTIPLIER
    words = (words ^ words.shift_in_zeros(15)) * _SECOND_MULTIPLIER
    return words ^ words.shift_in_zeros(16)


def row_terms(problem: Problem, flat_head: Value, token: Value) -> tuple[Value, Value]:
    """A row's own word, and the seed of its head's words for the keys."""
    flat_head = flat_head + problem.integer("first_flat_head")
    row_seed, key_seed = (
        _scramble((flat_head ^ problem.integer(name)).to(I32)) for name in ("seed_0", "seed_1")
    )
    return _scramble(row_seed ^ token), key_seed


def of_rows(problem: Problem, row_word: Value, key_seed: Value) -> Callable[..., list[Value]]:
    """The function that takes keys and vectors, and applies those keys' dropout to each."""
    if not problem.variant.has_dropout:
        return lambda keys, *vectors: list(vectors)
    keep_from, factor = problem.integer("keep_from"), problem.real("kept_factor")

    def dropped(keys: Value, *vectors: Value) -> list[Value]:
        words = (row_word ^ _scramble(key_seed ^ keys)) * _FIRST_MULTIPLIER
        is_kept = (words ^ (words >> 15)) * _SECOND_MULTIPLIER >= keep_from
        return [where(is_kept, vector * factor, 0) for vector in vectors]

    return dropped
