"""Hash nested tensors and built-in types, independently of how a file stores them."""

import hashlib
import json
from typing import Any

import torch


def compute_checksum(value: Any) -> str:
    """Return the SHA-256 of `value`. Raise `ValueError` if it holds an unsupported type."""
    try:
        serialized = json.dumps(value, sort_keys=True, default=_serialize_tensor)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"a key or value has an unsupported type ({error})") from None
    return hashlib.sha256(serialized.encode()).hexdigest()


def _serialize_tensor(tensor: torch.Tensor) -> list[Any]:
    raw_bytes = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(raw_bytes.data).hexdigest()]
