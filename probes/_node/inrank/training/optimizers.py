"""Tells that an optimizer has stepped from torch's count of the changes to its tensors."""

from __future__ import annotations

import sys
import weakref

from ...common.light import Any

_MOST = 4


class Optimizers:
    """It holds no tensor. Even a weak reference to one would make `swap_tensors` fail."""

    def __init__(self) -> None:
        self._known: list[list[Any]] = []  # A weak reference, and the versions last seen.

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(self, optimizer: object, *_: object, **__: object) -> None:
        others = [entry for entry in self._known if entry[0]() is not None]
        if not any(entry[0]() is optimizer for entry in others):
            self._known = [*others[1 - _MOST :], [weakref.ref(optimizer), None]]

    def attributes(self) -> list[dict[str, Any]]:
        return [vars(each) for each in (entry[0]() for entry in self._known) if each is not None]

    def stepped(self) -> dict[str, Any] | None:
        """The attributes of one that has changed its weights since the last look."""
        found = None
        for entry in self._known:
            optimizer = entry[0]()
            if optimizer is not None:
                seen = versions(vars(optimizer))
                if entry[1] not in (None, seen):
                    found = vars(optimizer)
                entry[1] = seen
        return found


def versions(optimizer: dict[str, Any]) -> tuple[int, ...]:
    """A fused optimizer changes only those of its state."""
    torch = sys.modules["torch"]
    tensors = list(next(iter(optimizer.get("state", {}).values()), {}).values())
    for group in optimizer.get("param_groups", ())[-2:]:
        tensors += group["params"][:1] + group["params"][-1:]
    tensor, version = torch.Tensor, torch.Tensor._version.__get__
    with torch._C.DisableTorchFunction():  # A subclass or a mode could run the job's code.
        return tuple([version(each) for each in tensors if issubclass(type(each), tensor)])


def weights(optimizer: dict[str, Any]) -> dict[int, int]:
    """The size of each, by its id. A plain tensor is likelier an input, such as an attack's."""
    torch = sys.modules["torch"]
    tensors = [each for group in optimizer["param_groups"] for each in group["params"]]
    tensors = [each for each in tensors if issubclass(type(each), torch.nn.Parameter)]
    with torch._C.DisableTorchFunction():
        return {id(each): torch.Tensor.numel(each) for each in tensors}


def trained(optimizers: list[dict[str, Any]], but: list[frozenset[int]]) -> dict[int, int]:
    """By the id of each plain parameter that can learn, a number that grows when it is stepped."""
    torch = sys.modules["torch"]
    tensor, version = torch.Tensor, torch.Tensor._version.__get__
    found: dict[int, int] = {}
    with torch._C.DisableTorchFunction():
        for optimizer in optimizers:
            own = {
                id(each): each
                for group in optimizer.get("param_groups", ())
                if type(group.get("lr")) not in (int, float) or group["lr"]
                for each in group["params"]
            }
            for key in set(own).difference(*but):
                if type(own[key]) is torch.nn.Parameter and own[key].requires_grad:
                    found[key] = version(own[key])
        for optimizer in optimizers if found else ():
            for each, state in optimizer.get("state", {}).items():
                if id(each) in found:
                    found[id(each)] += sum(version(v) for v in state.values() if type(v) is tensor)
    return found


def learning_rates(optimizers: list[dict[str, Any]], shared: frozenset[int]) -> list[float]:
    """Of the optimizers that hold all the `shared` weights, for the groups that hold only such.

    A rate that is a tensor is left unread.
    """
    rates = []
    for optimizer in optimizers:
        groups = [(g.get("lr"), set(map(id, g["params"]))) for g in optimizer["param_groups"]]
        if not shared.difference(*(own for _, own in groups)):
            rates += [rate for rate, own in groups if own and own <= shared]
    return [float(rate) for rate in rates if type(rate) in (int, float) and 0 <= rate < 1e9]
