"""The layer stacks, which map embeddings and memory to hidden states and new memory.

Shapes are lettered as in `positions`.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from lmtrain.config.registries import POSITION_SCHEMES
from lmtrain.config.schema import ContextConfig, ModelConfig
from lmtrain.models.initialization import create_final_norm, create_layer_norm, create_linear
from lmtrain.models.positions import AttentionContext, PositionScheme, compute_sinusoids
from lmtrain.models.state import KeyValueCache, LayerCache, RecurrentState
from lmtrain.ops import dispatch
from lmtrain.ops.attention import (
    AttentionMask,
    FlashMask,
    build_causal_mask,
    build_flash_mask,
    compute_attention,
)
from lmtrain.ops.dispatch import RegionRunner
from lmtrain.ops.dropout import Dropout
from lmtrain.ops.linear import linear


class Backbone(nn.Module, ABC):
    @abstractmethod
    def forward(
        self,
        embedded: Tensor,
        state: RecurrentState,
        missing_length: int = 0,
        cache: KeyValueCache | None = None,
        run_region: RegionRunner = dispatch.run_eagerly,
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the hidden states, [B, L, D], and the next `layer_memory` and `valid_length`."""

    def create_memory(
        self, batch_size: int, slot_count: int, matmul_dtype: torch.dtype, is_training: bool
    ) -> list[Tensor]:
        return []

    def count_context_segments(self, context: ContextConfig) -> int:
        """Return the number of earlier segments that can affect a segment, through the state."""
        return 0

    def list_hidden_matrices(self) -> list[Tensor]:
        """Return the weights that map one hidden representation to another."""
        modules = list(self.modules())
        return [module.weight for module in modules if isinstance(module, nn.Linear)] + [
            module.in_proj_weight for module in modules if isinstance(module, nn.MultiheadAttention)
        ]


class TransformerBackbone(Backbone):
    """`encoder` only holds the weights. This class computes its function with lmtrain's ops."""

    def __init__(self, config: ModelConfig, position_count: int) -> None:
        super().__init__()
        layers = [
            nn.TransformerEncoderLayer(
                config.d_model,
                config.n_head,
                config.d_inner,
                config.dropout,
                batch_first=True,
                norm_first=config.pre_lnorm,
            )
            for _ in range(config.n_layer)
        ]
        self.encoder = nn.TransformerEncoder(layers[0], len(layers), enable_nested_tensor=False)
        self.encoder.layers = nn.ModuleList(layers)  # replaces its copies of the first layer
        self.dropout = Dropout(config.dropout, config.segment_dropout)
        self.final_norm = create_final_norm(config)
        self._head_shape = (config.n_head, config.d_model // config.n_head)

    def forward(
        self,
        embedded: Tensor,
        state: RecurrentState,
        missing_length: int = 0,
        cache: KeyValueCache | None = None,
        run_region: RegionRunner = dispatch.run_eagerly,
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        layers, start = self.encoder.layers, cache.length if cache else 0
        key_count = start + embedded.shape[1]
        caches = cache.get_layers(len(layers), key_count + missing_length) if cache else None
        hidden = run_region(TransformerBackbone._add_positions, self, embedded, start)
        uses_flash = dispatch.should_use_flash_attention(hidden, *self._head_shape)
        mask: AttentionMask = FlashMask() if uses_flash else build_causal_mask(hidden, key_count)
        for index, layer in enumerate(layers):
            assert isinstance(layer, nn.TransformerEncoderLayer)
            layer_cache = caches[index] if caches else None
            hidden = run_region(
                TransformerBackbone._run_layer, self, layer, hidden, mask, layer_cache
            )
        return self.final_norm(hidden), [], state.valid_length

    def _add_positions(self, embedded: Tensor, start: int) -> Tensor:
        _, length, width = embedded.shape
        positions = torch.arange(
            start, start + length, dtype=embedded.dtype, device=embedded.device
        )
        hidden: Tensor = self.dropout(
            embedded + compute_sinusoids(positions, width, interleaved=True)
        )
        return hidden

    def _run_layer(
        self,
        layer: nn.TransformerEncoderLayer,
        hidden: Tensor,
        mask: AttentionMask,
        cache: LayerCache | None,
    ) -> Tensor:
        if layer.norm_first:
            hidden = hidden + self._run_attention(layer.self_attn, layer.norm1(hidden), mask, cache)
            return hidden + self._run_feed_forward(layer, layer.norm2(hidden))
        hidden = layer.norm1(hidden + self._run_attention(layer.self_attn, hidden, mask, cache))
        outputs: Tensor = layer.norm2(hidden + self._run_feed_forward(layer, hidden))
        return outputs

    def _run_attention(
        self,
        attention: nn.MultiheadAttention,
        hidden: Tensor,
        mask: AttentionMask,
        cache: LayerCache | None,
    ) -> Tensor:
        projected = linear(hidden, attention.in_proj_weight, attention.in_proj_bias)
        projected = projected.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = projected.unbind()  # each [B, H, L, E]
        if cache:
            key, value = cache.append_positions(projected[1:]).unbind()
        query = query * attention.head_dim**-0.5
        attended = compute_attention(query, key, value, mask, self.dropout.rate)
        outputs: Tensor = self.dropout(
            _apply_linear(attention.out_proj, attended.transpose(1, 2).flatten(2))
        )
        return outputs

    def _run_feed_forward(self, layer: nn.TransformerEncoderLayer, hidden: Tensor) -> Tensor:
        inner = self.dropout.apply_after_relu(_apply_linear(layer.linear1, hidden))
        outputs: Tensor = self.dropout(_apply_linear(layer.linear2, inner))
        return outputs


def _apply_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)


def _holds_key_values(memory: Tensor) -> bool:
    return memory.ndim > 3


class TransformerXLAttention(nn.Module):
    """Heads come first, so that one product applies a head's distance vectors to the batch."""

    def __init__(self, config: ModelConfig, position_count: int, layer_index: int) -> None:
        super().__init__()
        self.head_shape = (config.n_head, config.d_head)
        width = config.n_head * config.d_head
        self.query = create_linear(config, config.d_model, width, bias=False)
        self.key_value = create_linear(config, config.d_model, 2 * width, bias=False)
        scheme = POSITION_SCHEMES[config.attention]
        self.positions: PositionScheme = scheme(config, position_count, layer_index)
        self.output = create_linear(config, width, config.d_model, bias=False)
        self.dropatt = Dropout(config.dropatt)

    def forward(
        self,
        hidden: Tensor,
        memory: Tensor | None,
        context: AttentionContext,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the keys and values of memory and segment, [2, H, B, K, E]."""
        key_values = self._project_key_values(hidden)
        if memory is not None:
            # Projected separately, so that the backward pass skips the gradient of `memory`.
            is_projected = _holds_key_values(memory)
            earlier = (
                memory.permute(2, 3, 0, 1, 4) if is_projected else self._project_key_values(memory)
            )
            key_values = torch.cat([earlier.to(key_values.dtype), key_values], dim=3)
        key_values = cache.append_positions(key_values) if cache else key_values.contiguous()
        key, value = key_values.unbind()
        query = self.query(hidden).unflatten(2, self.head_shape).permute(2, 0, 1, 3).contiguous()
        query, distance_scores = self.positions.transform_query(query, context, cache)
        key = self.positions.transform_key(key, context)
        attended = compute_attention(
            query, key, value, context.mask, self.dropatt.rate, distance_scores
        )
        return self.output(attended.permute(1, 2, 0, 3).flatten(2)), key_values

    def _project_key_values(self, inputs: Tensor) -> Tensor:
        projected: Tensor = self.key_value(inputs).unflatten(2, (2, *self.head_shape))
        return projected.permute(2, 3, 0, 1, 4)


class TransformerXLLayer(nn.Module):
    def __init__(self, config: ModelConfig, position_count: int, layer_index: int) -> None:
        super().__init__()
        self.pre_lnorm = config.pre_lnorm
        self.attention = TransformerXLAttention(config, position_count, layer_index)
        self.attention_norm = create_layer_norm(config)
        self.expand = create_linear(config, config.d_model, config.d_inner, bias=True)
        self.contract = create_linear(config, config.d_inner, config.d_model, bias=True)
        self.feed_forward_norm = create_layer_norm(config)
        self.dropout = Dropout(config.dropout, config.segment_dropout)

    def forward(
        self,
        hidden: Tensor,
        memory: Tensor | None,
        context: AttentionContext,
        cache: LayerCache | None,
        memory_slots: slice | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the keys and values at `memory_slots`, [B, slots, 2, H, E]."""
        if (vectors := self.attention.positions.get_input_vectors(context)) is not None:
            memory = None if memory is None else memory + vectors[: memory.shape[1]]
            hidden = hidden + vectors[-hidden.shape[1] :]
        norm = self.attention_norm
        if self.pre_lnorm:
            memory = memory if memory is None or _holds_key_values(memory) else norm(memory)
            attended, key_values = self.attention(norm(hidden), memory, context, cache)
            hidden = hidden + self.dropout(attended)
            hidden = hidden + self._run_feed_forward(self.feed_forward_norm(hidden))
        else:
            attended, key_values = self.attention(hidden, memory, context, cache)
            hidden = norm(hidden + self.dropout(attended))
            hidden = self.feed_forward_norm(hidden + self._run_feed_forward(hidden))
        if memory_slots is None:
            return hidden, None
        return hidden, key_values.detach().permute(2, 3, 0, 1, 4)[:, memory_slots]

    def _run_feed_forward(self, hidden: Tensor) -> Tensor:
        inner = self.dropout.apply_after_relu(self.expand(hidden))
        outputs: Tensor = self.dropout(self.contract(inner))
        return outputs


class TransformerXLBackbone(Backbone):
    """Transformer-XL (Dai et al., 2019)."""

    def __init__(self, config: ModelConfig, position_count: int) -> None:
        super().__init__()
        self._config = config
        self._scheme: type[PositionScheme] = POSITION_SCHEMES[config.attention]
        self.shared = nn.ParameterDict(self._scheme.create_shared_parameters(config))
        self.layers = nn.ModuleList(
            TransformerXLLayer(config, position_count, index) for index in range(config.n_layer)
        )
        self.final_norm = create_final_norm(config)
        self.dropout = Dropout(config.dropout, config.segment_dropout)

    def create_memory(
        self, batch_size: int, slot_count: int, matmul_dtype: torch.dtype, is_training: bool
    ) -> list[Tensor]:
        """Keys and values stay valid only while the weights are fixed and positions relative."""
        config, scheme, weight = self._config, self._scheme, next(self.parameters())
        if scheme.is_absolute or (is_training and not scheme.trains_on_cached_keys):
            return [weight.new_zeros(batch_size, slot_count, config.d_model) for _ in self.layers]
        shape = (2, config.n_head, batch_size, slot_count, config.d_head)  # the attention's layout
        return [
            weight.new_zeros(shape, dtype=matmul_dtype).permute(2, 3, 0, 1, 4) for _ in self.layers
        ]

    def count_context_segments(self, context: ContextConfig) -> int:
        """Each layer's memory was computed from the memory of the layer below."""
        return len(self.layers) * -(-context.mem_len // context.bptt)

    def forward(
        self,
        embedded: Tensor,
        state: RecurrentState,
        missing_length: int = 0,
        cache: KeyValueCache | None = None,
        run_region: RegionRunner = dispatch.run_eagerly,
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        length, slot_count = embedded.shape[1], state.layer_memory[0].shape[1]
        cached_length = cache.length if cache else 0
        key_count = (cached_length or slot_count) + length
        # Distances, unlike absolute positions, do not depend on whether the segment is full.
        full_count = key_count + (missing_length if cache or self._scheme.is_absolute else 0)
        needs_bias = self._scheme.has_distance_scores or state.context.same_length
        head_shape = self._config.n_head, self._config.d_head
        uses_flash = not needs_bias and dispatch.should_use_flash_attention(embedded, *head_shape)
        hidden, context = run_region(
            TransformerXLBackbone._prepare_inputs,
            *(self, embedded, state, key_count, full_count, uses_flash, cache),
        )
        reads_memory = slot_count and not cached_length
        if cache:
            caches = cache.get_layers(len(self.layers), full_count)
            for layer, memory, own in zip(self.layers, state.layer_memory, caches, strict=True):
                hidden, _ = layer(hidden, memory if reads_memory else None, context, own, None)
            return self.dropout(self.final_norm(hidden)), state.layer_memory, state.valid_length

        # The next segment reads the last `ext_len` positions again, so they stay out of the memory.
        mem_len, new_count = state.context.mem_len, max(0, length - state.context.ext_len)
        slots = slice(max(0, slot_count + new_count - mem_len), slot_count + new_count)
        layer_memory = []
        for layer, memory in zip(self.layers, state.layer_memory, strict=True):
            assert isinstance(layer, TransformerXLLayer)
            inputs = hidden.detach()
            hidden, new_memory = run_region(
                TransformerXLLayer.forward,
                *(layer, hidden, memory if reads_memory else None, context, None),
                slots if _holds_key_values(memory) else None,
            )
            if new_memory is None and new_count >= mem_len:
                new_memory = inputs[:, new_count - mem_len : new_count]
            elif new_memory is None:
                new_memory = torch.cat([memory, inputs], 1)[:, slots]
            layer_memory.append(new_memory)
        valid_length = (state.valid_length + new_count).clamp(max=mem_len)
        return self.dropout(self.final_norm(hidden)), layer_memory, valid_length

    def _prepare_inputs(
        self,
        embedded: Tensor,
        state: RecurrentState,
        key_count: int,
        full_count: int,
        uses_flash: bool,
        cache: KeyValueCache | None,
    ) -> tuple[Tensor, AttentionContext]:
        hidden, context = self.dropout(embedded), state.context
        tables = cache and cache.position_tables
        tables = tables or self._build_position_tables(hidden, full_count, context)
        if cache:
            cache.position_tables = tables
        empty_counts, slot_count = None, state.layer_memory[0].shape[1]
        if state.has_empty_slots and slot_count:
            empty_counts = slot_count - state.valid_length
        mask: AttentionMask
        if uses_flash:
            mask = build_flash_mask(self._config.n_head, hidden.shape[1], key_count, empty_counts)
        else:
            window = context.mem_len if context.same_length else None
            mask = build_causal_mask(hidden, key_count, window, empty_counts)
        return hidden, AttentionContext(*tables, self.shared, mask, key_count)

    def _build_position_tables(
        self, hidden: Tensor, max_distance: int, context: ContextConfig
    ) -> tuple[Tensor, Tensor | None]:
        distances = torch.arange(max_distance, -1, -1, device=hidden.device)
        if context.clamp_len > 0:
            distances = distances.clamp(max=context.clamp_len)
        encode = self._scheme.encode_distances
        return distances, encode(distances.to(hidden.dtype), self._config, self.dropout)
