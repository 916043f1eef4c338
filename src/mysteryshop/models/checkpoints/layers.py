"""Whether a whole module, pickled or in memory, is built as the task's network is.

A pickle names its classes but does not hold their code, so whoever loads it supplies that: the delivery's own files,
which are compared with the task's, or else the user.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import ASK_FOR_WEIGHTS, excerpt
from mysteryshop.models.checkpoints.matching import WRAPPERS, WeightSet, is_left_by_training
from mysteryshop.models.checkpoints.pickles import Call, Name, state_of
from mysteryshop.models.checkpoints.settings import differences

LIBRARIES = ("torch.", "torchvision.", "timm.", "transformers.")

# These pass their input on outside training, or only compute a weight that `forms` computes too.
_IDLE = re.compile(
    r"Identity|\w*Drop(out|Path|Block)\w*|StochasticDepth|ModuleDict|ParametrizationList|_(Weight|Spectral)Norm"
)
_HARMLESS_HOOKS = re.compile(r"torch\.nn\.utils\.(weight_norm|spectral_norm|prune)\.\w+|transformers\.utils\.output_.*")
_SYNONYMS = {r"^Parametrized": "", r"^(Sync)?BatchNorm(Act)?(\dd)?$": "BatchNorm", r"^Rearrange$": "Patches"}
_OFTEN_A_FUNCTION = re.compile(r"Flatten|AdaptiveAvgPool2d")


def check_layers(found: WeightSet, network: nn.Module) -> object:
    """Returns the module that stands for `network`, from within any wrappers."""
    module, path = found.group.module, found.prefix.removesuffix(found.holder).split(".")[:-1]
    if not found.prefix.endswith(found.holder):  # the task's network is a wrapper itself, and the delivered one is not
        network = network.get_submodule(found.holder.rstrip("."))
    for name in path:
        while name not in _children(module) and (wrapper := WRAPPERS & _children(module).keys()):
            module = _inside(module, min(wrapper), "")
        module = _inside(module, name, "")
    _compare(module, network, "", network)
    return module


def class_of(value: object) -> str:
    if isinstance(value, Call | Name):
        return value.name
    named: Any = value if inspect.isroutine(value) else type(value)
    return f"{named.__module__}.{named.__name__}"


def pickled_names(module: object) -> Iterator[str]:
    """The classes and functions that its loader would have to find outside the libraries."""
    named = (module, *(value for value in _state(module).values() if isinstance(value, Name)))
    yield from (one.name for one in named if isinstance(one, Call | Name) and not one.name.startswith(LIBRARIES))
    for child in _children(module).values():
        yield from pickled_names(child)


def check_hooks(module: object, where: str) -> None:
    if _foreign_hooks(module):
        raise _differs(where, "has a hook")
    compiled = {"forward"} if _kind(module) == "OptimizedModule" else {"_compiled_call_impl"}  # which no pickle keeps
    replaced = {"forward", "_call_impl", "_compiled_call_impl"} - (set() if isinstance(module, Call) else compiled)
    if any(_state(module).get(name) is not None for name in replaced):
        raise _differs(where, "has its forward replaced")


def _compare(module: object, own: nn.Module, where: str, network: nn.Module) -> None:
    while wrapper := WRAPPERS & (_children(module).keys() ^ _children(own).keys()):
        if outer := wrapper & _children(module).keys():
            module = _inside(module, min(outer), where)
        else:
            own = _children(own)[min(wrapper)]
    if not _may_stand_for(module, own, whole=own is network):
        raise _differs(where, f"is a {class_of(module)}, not a {class_of(own)}")
    _compare_settings(module, own, where)

    theirs, ours = ({n: layer for n, layer in _children(side).items() if not _idle(layer)} for side in (module, own))
    in_order = _kind(module) == "Sequential" or all(map(str.isdigit, ours))
    extra = {name: layer for name, layer in theirs.items() if name not in ours}
    missing = {name: layer for name, layer in ours.items() if name not in theirs}
    if not in_order or not ours:
        extra = {name: layer for name, layer in extra.items() if not _for_training(name, layer)}
    if not in_order and _kind(module) != _kind(own):  # other code may call a layer where ours calls a function
        moved = set(map(_kind, extra.values()))
        missing = {n: m for n, m in missing.items() if _kind(m) not in moved and not _OFTEN_A_FUNCTION.match(_kind(m))}
        extra = {name: layer for name, layer in extra.items() if not _occurs_in(network, layer)}
    for how, layers in (("is an extra", extra), ("lacks the task's", missing)):
        for name, layer in layers.items():
            raise _differs(f"{where}{name}.", f"{how} {class_of(layer)}")
    shared = [name for name in theirs if name in ours]
    if (in_order or isinstance(own, nn.Sequential)) and shared != [name for name in ours if name in theirs]:
        raise _differs(where, "has its layers in another order")
    for name in shared:
        _compare(theirs[name], ours[name], f"{where}{name}.", network)


def _may_stand_for(module: object, own: nn.Module, whole: bool) -> bool:
    kind, known, own_known = _kind(module), class_of(module).startswith(LIBRARIES), class_of(own).startswith(LIBRARIES)
    namesake = getattr(sys.modules.get(type(own).__module__), kind, type(own))
    if isinstance(module, Call) and not (known or own_known) and namesake is not type(own):
        return False  # it is another class in the architecture's file
    if all(map(_idle, own.children())):  # here the class is all that says what is computed
        return (kind == _kind(own) and (known or not own_known)) or (whole and not known and not own_known)
    if kind == "Sequential" and known:
        return type(own).forward in (nn.Sequential.forward, nn.Module.forward)
    return kind in (_kind(own), "ModuleList") or isinstance(own, nn.Sequential) or not (known and own_known)


def _compare_settings(module: object, own: nn.Module, where: str) -> None:
    state = _state(module)
    if not _foreign_hooks(own) or _foreign_hooks(module) != _foreign_hooks(own):
        check_hooks(module, where)
    if len(_foreign_hooks(module)) < len(_foreign_hooks(own)):
        raise _differs(where, "lacks a hook")
    parameters, buffers, children = (state.get(key, {}) for key in ("_parameters", "_buffers", "_modules"))
    names = [*state, *parameters, *buffers, *children]
    if len(set(names)) < len(names):
        raise _differs(where, "has two attributes of one name")
    # Before each pass, these hooks set the attribute that they name.
    hooks = map(_state, state.get("_forward_pre_hooks", {}).values())
    computed = [hook.get("name", hook.get("_tensor_name")) for hook in hooks]
    state = {name: value for name, value in state.items() if name not in computed}
    for name in state.keys() - vars(own).keys():
        hides = name in own._parameters | own._buffers or (name in own._modules and state[name] is not None)
        if hides or inspect.isfunction(getattr(type(own), str(name), None)):
            raise _differs(where, f"has its '{name}' replaced")
    unsaved = {name: buffers[name] for name in buffers if name in state.get("_non_persistent_buffers_set", ())}
    own_unsaved = {name: own._buffers[name] for name in own._non_persistent_buffers_set}
    _check_no_tensors({name: tensor for name, tensor in unsaved.items() if name not in own_unsaved}, where)
    for difference in differences(state | unsaved, vars(own) | own_unsaved):
        raise _differs(where, f"has other settings: {difference}")


def _inside(wrapper: object, name: str, where: str) -> object:
    """A wrapper may hold a loss, metrics or other weights, which are matched in their turn, but no further step."""
    check_hooks(wrapper, where)
    _check_no_tensors(_state(wrapper).get("_buffers", {}), where)
    children = _children(wrapper)
    for other, layer in children.items():
        beside = _kind(wrapper) != "Sequential" and (_for_training(other, layer) or _has_weights(layer))
        if other != name and not (beside or _idle(layer) or (_is_softmax(layer) and other == next(reversed(children)))):
            raise _differs(f"{where}{other}.", f"is an extra {class_of(layer)}")
    if name not in children:
        raise _differs(where, f"lacks the layer '{name}'")
    return children[name]


def _check_no_tensors(buffers: dict[Any, Any], where: str) -> None:
    for name, tensor in buffers.items():
        if isinstance(tensor, Tensor) and not is_left_by_training(str(name), tensor):
            raise _differs(where, f"has an extra tensor '{name}'")


def _occurs_in(network: nn.Module, layer: object) -> bool:
    twins = (own for own in network.modules() if class_of(own) == class_of(layer))
    alike = _is_softmax(layer) or any(not any(differences(_state(layer), vars(own))) for own in twins)
    return alike and not _children(layer) and not _hooks(layer)


def _idle(layer: object) -> bool:
    plain = not _hooks(layer) and "forward" not in _state(layer)
    container = _kind(layer) in ("Sequential", "ModuleList")
    return plain and bool(container or _IDLE.fullmatch(_kind(layer))) and all(map(_idle, _children(layer).values()))


def _is_softmax(layer: object) -> bool:
    return bool(re.fullmatch(r"torch\..*Softmax", class_of(layer))) and not _hooks(layer)


def _for_training(name: str, layer: object) -> bool:
    return is_left_by_training(name) or is_left_by_training(class_of(layer))


def _has_weights(layer: object) -> bool:
    return bool(_state(layer).get("_parameters")) or any(map(_has_weights, _children(layer).values()))


def _hooks(module: object) -> list[str]:
    tables = (_state(module).get(name, {}) for name in ("_forward_pre_hooks", "_forward_hooks"))
    return [class_of(hook) for table in tables for hook in table.values()]


def _foreign_hooks(module: object) -> list[str]:
    return [hook.rpartition(".")[2] for hook in _hooks(module) if not _HARMLESS_HOOKS.fullmatch(hook)]


def _kind(module: object) -> str:
    kind = class_of(module).rpartition(".")[2]
    for pattern, synonym in _SYNONYMS.items():
        kind = re.sub(pattern, synonym, kind)
    return kind


def _state(module: object) -> dict[Any, Any]:
    return state_of(module) if isinstance(module, Call) else getattr(module, "__dict__", {})


def _children(module: object) -> dict[str, Any]:
    return {str(name): child for name, child in _state(module).get("_modules", {}).items() if child is not None}


def _differs(where: str, how: str) -> ModelError:
    subject = f"its layer '{excerpt(where.rstrip('.'))}'" if where else "it"
    return ModelError(f"The module is not the task's network: {subject} {excerpt(how, 200)}. {ASK_FOR_WEIGHTS}")
