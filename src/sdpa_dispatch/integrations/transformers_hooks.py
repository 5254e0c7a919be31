"""What transformers has no interface for: refusing a model that would never call us, and reaching other processes."""

import functools
import importlib.util
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from .transformers_refusals import require_attention_interface

# The configs of models inside another, by identity. A part with attention of its own is no reason to refuse the rest.
_parts: "weakref.WeakValueDictionary[int, PreTrainedConfig]" = weakref.WeakValueDictionary()


@functools.cache
def install(register: Callable[[], None]) -> None:
    """`register` is what a process that unpickles a model has to call."""
    for name in ("get_correct_attn_implementation", "set_attn_implementation"):
        setattr(PreTrainedModel, name, _checked(getattr(PreTrainedModel, name)))
    reduce = PreTrainedConfig.__reduce_ex__

    def reduce_with_registration(config: Any, protocol: Any) -> Any:
        make, arguments, *state = reduced = reduce(config, protocol)
        # The implementation is kept under a private name, so it is found by its value.
        if not any(isinstance(each, str) and each == "dispatch" for each in vars(config).values()):
            return reduced
        return _made_after, (register, make, arguments), *state

    PreTrainedConfig.__reduce_ex__ = reduce_with_registration


def _made_after(register: Callable[[], None], make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Pickles hold this name."""
    register()
    return make(*arguments)


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Both methods take the implementation first: a name, or one for each part."""

    @functools.wraps(method)
    def checked(model: Any, *arguments: Any, **keywords: Any) -> Any:
        asked = next(
            iter(arguments), keywords.get("attn_implementation", keywords.get("requested_attention"))
        )
        _parts.update({id(part): part for part in _parts_of(model.config)})
        if (asked.get("") if isinstance(asked, dict) else asked) == "dispatch" and id(
            model.config
        ) not in _parts:
            _require_a_way_in(model)
        return method(model, *arguments, **keywords)

    return checked


def _require_a_way_in(model: Any) -> None:
    configs = [model.config, *_parts_of(model.config)]
    modules = [sys.modules.get(type(model).__module__), *map(_modeling_module, configs)]
    if not any(module is None or hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules):
        for config in configs:
            require_attention_interface(config)


def _parts_of(config: Any) -> Iterator[Any]:
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield part
            yield from _parts_of(part)


def _modeling_module(config: Any) -> Any:
    """None if its name cannot be told from the config's."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    is_known = name in sys.modules or (name.startswith("transformers.") and importlib.util.find_spec(name))
    return importlib.import_module(name) if is_known and ".modeling_" in name else None
