"""Train and use word-level language models with `train`, `resume`, `load` and `evaluate`."""

from importlib import import_module
from typing import TYPE_CHECKING

from lmtrain.errors import InputError, Interrupted, LmtrainError

if TYPE_CHECKING:
    from lmtrain.api import Run, evaluate, load, resume, train
    from lmtrain.inference.evaluation import Evaluation
    from lmtrain.inference.generation import Prediction
    from lmtrain.inference.model import Model
    from lmtrain.inference.scoring import Score, WordScore

__version__ = "0.7.0"
__all__ = [
    "Evaluation",
    "InputError",
    "Interrupted",
    "LmtrainError",
    "Model",
    "Prediction",
    "Run",
    "Score",
    "WordScore",
    "evaluate",
    "load",
    "resume",
    "train",
]

# Imported on first access, so that `lmtrain --help` does not import torch.
_MODULE_BY_EXPORT = dict.fromkeys(("Run", "evaluate", "load", "resume", "train"), "api") | {
    "Evaluation": "inference.evaluation",
    "Model": "inference.model",
    "Prediction": "inference.generation",
    "Score": "inference.scoring",
    "WordScore": "inference.scoring",
}

if not TYPE_CHECKING:  # a visible `__getattr__` makes type checkers accept any attribute

    def __getattr__(name):
        if name not in _MODULE_BY_EXPORT:
            raise AttributeError(f"module 'lmtrain' has no attribute {name!r}")
        return getattr(import_module(f"lmtrain.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
