"""Position schemes: Transformer-XL's four, and rotary encoding.

Shapes use B for the batch, L for the segment's length, K for memory plus segment, F for what K
would be if the segment were full, H for heads, D for d_model and E for d_head.
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lmtrain.config.schema import ModelConfig
from lmtrain.models.initialization import create_bias, create_linear, create_weight
from lmtrain.models.state import LayerCache
from lmtrain.ops.attention import AttentionMask, DistanceScores, build_rotations, rotate_vectors


def compute_sinusoids(positions: Tensor, width: int, *, interleaved: bool) -> Tensor:
    """Return [positions, width] of sines and cosines, interleaved or with all the sines first."""
    exponents = torch.arange(0, width, 2, dtype=positions.dtype, device=positions.device) / width
    angles = positions[:, None] * 10000.0**-exponents
    sinusoids = torch.stack([angles.sin(), angles.cos()], dim=2 if interleaved else 1)
    return sinusoids.flatten(1)[:, :width]


class AttentionContext(NamedTuple):
    """What all layers share in one forward pass."""

    distances: Tensor  # [F + 1]: F down to 0, capped at clamp_len
    encodings: Tensor | None  # [F + 1, ...]: the scheme's encoding of `distances`
    shared_parameters: nn.ParameterDict
    mask: AttentionMask
    key_count: int

    def select_distances(self, table: Tensor) -> Tensor:
        """Return the rows for the distances K down to 0, given a row for each of `distances`."""
        excess = len(table) - self.key_count - 1
        return table[excess:] if excess else table


class PositionScheme(nn.Module):
    """One layer's part of a scheme, which modifies the layer's input or its attention scores."""

    is_absolute: ClassVar[bool] = False
    has_distance_scores: ClassVar[bool] = False
    trains_on_cached_keys: ClassVar[bool] = False
    """Whether the memory holds keys and values in training too, instead of the layer's inputs."""

    def __init__(self, config: ModelConfig, position_count: int, layer_index: int) -> None:
        super().__init__()
        self.head_shape = (config.n_head, config.d_head)
        self.scale: float = config.d_head**-0.5

    @staticmethod
    def create_shared_parameters(config: ModelConfig) -> dict[str, nn.Parameter]:
        return {}

    @staticmethod
    def encode_distances(
        distances: Tensor, config: ModelConfig, dropout: nn.Module
    ) -> Tensor | None:
        return None

    def get_input_vectors(self, context: AttentionContext) -> Tensor | None:
        """Return [K, D], to add to the layer's memory and input."""
        return None

    def transform_query(
        self, query: Tensor, context: AttentionContext, cache: LayerCache | None
    ) -> tuple[Tensor, DistanceScores | None]:
        """Map `query`, [H, B, L, E], to the scaled query for the keys, and any distance scores."""
        return query * self.scale, None

    def transform_key(self, key: Tensor, context: AttentionContext) -> Tensor:
        return key


class _SinusoidalScheme(PositionScheme):
    @staticmethod
    def encode_distances(distances: Tensor, config: ModelConfig, dropout: nn.Module) -> Tensor:
        encodings: Tensor = dropout(compute_sinusoids(distances, config.d_model, interleaved=False))
        return encodings


class RelativePositions(_SinusoidalScheme):
    """score = ((q + u) · k + (q + v) · W r) / sqrt(E), where r is the distance's sinusoid."""

    has_distance_scores = True

    def __init__(self, config: ModelConfig, position_count: int, layer_index: int) -> None:
        super().__init__(config, position_count, layer_index)
        width = config.n_head * config.d_head
        self.distance = create_linear(config, config.d_model, width, bias=False)

    @staticmethod
    def create_shared_parameters(config: ModelConfig) -> dict[str, nn.Parameter]:
        names = ("content_bias", "distance_bias")  # u and v
        return {name: create_weight(config, config.n_head, config.d_head) for name in names}

    def transform_query(
        self, query: Tensor, context: AttentionContext, cache: LayerCache | None
    ) -> tuple[Tensor, DistanceScores | None]:
        vectors = cache.distance_vectors if cache else None
        if vectors is None:
            vectors = self.distance(context.encodings).unflatten(1, self.head_shape) * self.scale
        if cache:
            cache.distance_vectors = vectors
        shared, vectors = context.shared_parameters, context.select_distances(vectors)
        scores = DistanceScores(_add_bias(query, shared["distance_bias"]), vectors.transpose(0, 1))
        return _add_bias(query, shared["content_bias"]) * self.scale, scores


class LearnedRelativePositions(PositionScheme):
    """score = ((q + u) · k + q · e + b) / sqrt(E), where e and b are indexed by distance."""

    has_distance_scores = True

    def __init__(self, config: ModelConfig, position_count: int, layer_index: int) -> None:
        super().__init__(config, position_count, layer_index)
        self.content_bias = create_weight(config, *self.head_shape)
        self.table = create_weight(config, position_count, *self.head_shape)
        self.biases = create_bias(position_count, config.n_head)

    def transform_query(
        self, query: Tensor, context: AttentionContext, cache: LayerCache | None
    ) -> tuple[Tensor, DistanceScores | None]:
        rows = context.select_distances(context.distances).clamp(max=len(self.table) - 1)
        table, biases = (p.index_select(0, rows) * self.scale for p in (self.table, self.biases))
        scores = DistanceScores(query, table.transpose(0, 1), biases.T)
        return _add_bias(query, self.content_bias) * self.scale, scores


class AbsolutePositions(_SinusoidalScheme):
    """Sinusoids added to the first layer's input, numbered backward from the last position."""

    is_absolute = True

    def __init__(self, config: ModelConfig, position_count: int, layer_index: int) -> None:
        super().__init__(config, position_count, layer_index)
        self.is_first_layer = layer_index == 0

    def get_input_vectors(self, context: AttentionContext) -> Tensor | None:
        assert context.encodings is not None
        return context.encodings[1 : context.key_count + 1] if self.is_first_layer else None


class LearnedAbsolutePositions(PositionScheme):
    """A table for each layer, added to its input. The last row is the last position."""

    is_absolute = True

    def __init__(self, config: ModelConfig, position_count: int, layer_index: int) -> None:
        super().__init__(config, position_count, layer_index)
        self.table = create_weight(config, position_count, config.d_model)

    def get_input_vectors(self, context: AttentionContext) -> Tensor:
        return self.table[1 - len(context.distances) :][: context.key_count]


class RotaryPositions(PositionScheme):
    """Queries and keys are rotated by angles proportional to their positions (Su et al., 2021).

    The memory holds unrotated keys, so positions do not grow with the length of the text.
    """

    trains_on_cached_keys = True

    @staticmethod
    def encode_distances(distances: Tensor, config: ModelConfig, dropout: nn.Module) -> Tensor:
        return build_rotations(compute_sinusoids(distances, config.d_head, interleaved=False))

    def transform_query(
        self, query: Tensor, context: AttentionContext, cache: LayerCache | None
    ) -> tuple[Tensor, DistanceScores | None]:
        assert context.encodings is not None
        return rotate_vectors(query, context.encodings[-query.shape[2] :] * self.scale), None

    def transform_key(self, key: Tensor, context: AttentionContext) -> Tensor:
        assert context.encodings is not None
        return rotate_vectors(key, context.encodings[-key.shape[2] :])


def _add_bias(query: Tensor, bias: Tensor) -> Tensor:
    """Add [H, E] to [H, B, L, E]. The cast keeps the sum in half precision under autocast."""
    return query + bias.to(query.dtype)[:, None, None]
