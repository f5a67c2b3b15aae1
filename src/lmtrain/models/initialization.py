"""Parameters and layers, initialized as the model's config specifies."""

import torch
from torch import Tensor, nn

from lmtrain.config.schema import ModelConfig
from lmtrain.ops.linear import Linear


def _initialize_weight(weight: Tensor, config: ModelConfig) -> Tensor:
    if config.init == "uniform":
        return nn.init.uniform_(weight, -config.init_range, config.init_range)
    return nn.init.normal_(weight, std=config.init_std)


def create_weight(config: ModelConfig, *shape: int) -> nn.Parameter:
    return nn.Parameter(_initialize_weight(torch.empty(shape), config))


def create_bias(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def create_projection(config: ModelConfig, width: int) -> nn.Parameter:
    """Return a [d_model, width] matrix."""
    projection = torch.empty(config.d_model, width)
    return nn.Parameter(nn.init.normal_(projection, std=config.proj_init_std))


def create_linear(config: ModelConfig, input_size: int, output_size: int, *, bias: bool) -> Linear:
    layer = Linear(input_size, output_size, bias=bias)
    _initialize_weight(layer.weight, config)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def create_final_norm(config: ModelConfig) -> nn.Module:
    return nn.LayerNorm(config.d_model) if config.final_norm else nn.Identity()


def create_layer_norm(config: ModelConfig) -> nn.LayerNorm:
    norm = nn.LayerNorm(config.d_model)
    nn.init.normal_(norm.weight, mean=1.0, std=config.init_std)
    return norm
