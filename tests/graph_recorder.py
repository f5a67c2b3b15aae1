"""A CUDA graph's semantics on the CPU: fixed ATen calls, replayed on fixed addresses.

A Python value that is baked in, or a buffer that is rebound, makes a replay differ from a call.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# These read a value on the host, or copy one from it. CUDA forbids both during capture.
_HOST_OPERATORS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh"}


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        """Otherwise torch.compile would run its functions eagerly under this mode."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.name in _HOST_OPERATORS:
            raise RuntimeError(f"{operator} is not permitted during capture")
        inputs = _alias_tensors((args, kwargs or {}))
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten":
            self.calls.append((operator, inputs, _alias_tensors(result)))
        return result


def _alias_tensors(tree):
    """Keep each tensor's address and strides, even if the object is later modified."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def record_graph(function):
    """Stand in for `capture_cuda_graph`."""
    function()
    with _Recorder() as recorder:
        result = function()

    @torch.no_grad()
    def replay_graph():
        for operator, inputs, outputs in recorder.calls:
            args, kwargs = _alias_tensors(inputs)
            values = tree_leaves(operator(*args, **kwargs))
            for buffer, value in zip(tree_leaves(outputs), values, strict=True):
                if isinstance(buffer, torch.Tensor) and buffer.data_ptr() != value.data_ptr():
                    buffer.copy_(value)
        return result.clone()

    return replay_graph
