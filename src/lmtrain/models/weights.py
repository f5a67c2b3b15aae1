"""Check stored weights against a model config, and extend them to a larger vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmtrain.config.schema import ModelConfig
from lmtrain.models.language_model import LanguageModel, build_model

Weights = dict[str, Tensor]


class _SkipInitialization(TorchFunctionMode):
    """Skip `nn.init`, whose ops on the meta device import torch's compiler, which takes seconds."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def build_meta_model(config: ModelConfig, vocab_size: int, segment_length: int) -> LanguageModel:
    """Build a model whose parameters have shapes but no storage."""
    with torch.device("meta"), _SkipInitialization():
        return build_model(config, vocab_size, segment_length)


def validate_weights(
    weights: Weights, config: ModelConfig, vocab_size: int, segment_length: int
) -> None:
    """Raise a `ValueError` unless `weights` fit the model of `config`. Allocates no tensor."""
    if config.n_layer > len(weights):  # even a layer without storage takes time and memory
        raise ValueError(f"model.n_layer is {config.n_layer}, with only {len(weights)} tensors")
    config = config.model_copy(update={"sample_softmax": 0})  # the sampler has no weights
    try:
        parameters = build_meta_model(config, vocab_size, segment_length).state_dict(keep_vars=True)
    except (OverflowError, RuntimeError, TypeError):
        raise ValueError("the model's dimensions overflow a tensor's size") from None
    first_names: dict[Tensor, str] = {}
    for name in parameters | weights:
        actual, expected = (
            tuple(tensors[name].shape) if name in tensors else "no tensor"
            for tensors in (weights, parameters)
        )
        if actual != expected:
            raise ValueError(f"for {name}, got {actual}, expected {expected}")
        if not weights[name].is_floating_point():
            raise ValueError(f"for {name}, got {weights[name].dtype}, expected floating point")
        first_name = first_names.setdefault(parameters[name], name)
        if name != first_name and not weights[name].float().equal(weights[first_name].float()):
            raise ValueError(f"{name} is tied to {first_name}, but differs from it")


def extend_last_cluster(weights: Weights, config: ModelConfig, word_counts: Tensor) -> None:
    """Add to `weights` a row for each word that it lacks. `word_counts` is positive, by word id.

    A new row is the mean of the cluster's rows, weighted by count. By Jensen's inequality its
    logit plus the weights' entropy is at most the cluster's log-sum-exp, for any hidden state. So
    the new words get at most their share of the cluster's counts, in proportion to their own
    counts, and the other clusters' probabilities do not change.
    """
    cluster = len(config.cutoffs)
    bias_name, counts = f"head.biases.{cluster}", word_counts[[0, *config.cutoffs][-1] :]
    old_counts, new_counts = counts.tensor_split([len(weights[bias_name])])
    shares = old_counts / old_counts.sum()
    for name in (f"embedding.tables.{cluster}", f"head.tables.{cluster}"):
        table = weights[name].float()
        weights[name] = torch.cat([table, (shares.float() @ table).expand(len(new_counts), -1)])
    biases = weights[bias_name].double()
    new_biases = shares @ (biases - shares.log()) + (new_counts / old_counts.sum()).log()
    weights[bias_name] = torch.cat([biases, new_biases]).float()
