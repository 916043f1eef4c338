"""A stand-in for a device that has no float64, such as Apple's MPS."""

import traceback
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)


class SinglePrecisionDevice(TorchFunctionMode):
    """Computes on the CPU, tracks which tensors would be on DEVICE, and notes the lines that put float64 there."""

    def __init__(self):
        super().__init__()
        self.storages, self.faults, self.used = WeakSet(), set(), False

    def holds(self, value):
        return isinstance(value, torch.Tensor) and not value.is_sparse and value.untyped_storage() in self.storages

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.device.__get__ and self.holds(args[0]):
            return DEVICE
        result, given = func(*args, **(kwargs or {})), tree_leaves((args, kwargs))
        named = [value for value in given if isinstance(value, torch.device) or (type(value) is str and "cpu" in value)]
        if func is torch.Tensor.cpu or named:
            there = bool(named) and torch.device(named[0]) == DEVICE
        elif func is torch.Tensor.to:
            there = self.holds([value for value in given if isinstance(value, torch.Tensor)][-1])
        else:
            there = any(map(self.holds, given))
        if func in (torch.Tensor.to, torch.Tensor.cpu) and self.holds(result) != there:
            result = result.clone()
        for tensor in tree_leaves(result) if there else ():
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                self.storages.add(tensor.untyped_storage())
                self.used = True
                if tensor.dtype in (torch.float64, torch.complex128):
                    caller = next(at for at in traceback.extract_stack()[-2::-1] if "site-packages" not in at.filename)
                    self.faults.add(f"{caller.filename}:{caller.lineno}")
        return result
