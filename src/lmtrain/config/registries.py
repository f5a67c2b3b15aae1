"""One registry for each kind of component. The schema takes its choices from them.

An entry is imported on first use, so that validating a config does not import torch.
"""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any


class Registry(Mapping[str, Any]):
    def __init__(self, module_name: str, **attribute_names: str) -> None:
        """Map each keyword to the attribute of that name in the module `module_name`."""
        self._module_name, self._attribute_names = module_name, attribute_names

    def __getitem__(self, name: str) -> Any:
        return getattr(import_module(self._module_name), self._attribute_names[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._attribute_names)

    def __len__(self) -> int:
        return len(self._attribute_names)


MODEL_KINDS = Registry(
    "lmtrain.models.language_model", transformer_xl="MemTransformerLM", transformer="TransformerLM"
)
POSITION_SCHEMES = Registry(
    "lmtrain.models.positions",
    relative="RelativePositions",
    learned_relative="LearnedRelativePositions",
    absolute="AbsolutePositions",
    learned_absolute="LearnedAbsolutePositions",
    rotary="RotaryPositions",
)
OPTIMIZERS = Registry(
    "lmtrain.optim.optimizers",
    adam="ADAM",
    sgd="SGD",
    adagrad="ADAGRAD",
    adamw="ADAMW",
    muon="MUON",
)
TOKENIZERS = Registry(
    "lmtrain.data.tokenization",
    whitespace="WHITESPACE",
    basic_english="BASIC_ENGLISH",
    words="WORDS",
    characters="CHARACTERS",
)
SCHEDULES = Registry(
    "lmtrain.optim.schedules",
    cosine="CosineSchedule",
    linear="LinearSchedule",
    inv_sqrt="InverseSqrtSchedule",
    dev_perf="PlateauSchedule",
    constant="LearningRateSchedule",
    step="StepSchedule",
)
