"""The language model, whose one forward pass serves training, evaluation and inference."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import ClassVar

import torch
from torch import Tensor, nn

from lmtrain.config.registries import MODEL_KINDS
from lmtrain.config.schema import ContextConfig, ModelConfig
from lmtrain.models.adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from lmtrain.models.backbones import TransformerBackbone, TransformerXLBackbone
from lmtrain.models.clusters import Capacities, Clusters
from lmtrain.models.output import ModelOutput
from lmtrain.models.pointers import CopyHead, NeuralCache, Pointer
from lmtrain.models.state import EMPTY_ID, KeyValueCache, PointerHistory, RecurrentState
from lmtrain.ops import dispatch
from lmtrain.ops.dropout import Dropout


class ParameterRole(Enum):
    """What an optimizer needs to know about a parameter."""

    HIDDEN_MATRIX = auto()
    OTHER_MATRIX = auto()  # word tables, projections, position tables and the copy head's matrices
    VECTOR = auto()  # biases, gains and scalars
    SPARSE_TABLE = auto()  # a word table whose gradient is sparse


class LanguageModel(nn.Module):
    backbone_type: ClassVar[type[TransformerBackbone | TransformerXLBackbone]]

    def __init__(self, config: ModelConfig, vocab_size: int, segment_length: int) -> None:
        """`segment_length` is that of training. It sets the size of learned position tables."""
        super().__init__()
        self.clusters = Clusters(config, vocab_size)
        self.embedding = AdaptiveEmbedding(config, self.clusters)
        self.body = self.backbone_type(config, segment_length + config.ext_len + config.mem_len)
        self.head = AdaptiveSoftmax(config, self.embedding)
        self.copy_head = CopyHead(config) if config.copy_len else None
        self.edge_dropout = Dropout(config.edge_dropout, config.segment_dropout)
        self._d_model = config.d_model

    @property
    def device(self) -> torch.device:
        return self.embedding.tables[0].device  # type: ignore[no-any-return]

    def init_state(
        self,
        batch_size: int,
        context: ContextConfig,
        *,
        max_slot_count: int | None = None,
        neural_cache: NeuralCache | None = None,
        matmul_dtype: torch.dtype | None = None,
    ) -> RecurrentState:
        """Return an empty state for the model's current mode, training or evaluation.

        It is preallocated for the whole context, or up to `max_slot_count`. With 0, it starts
        without slots and grows, which suits a text that may be far shorter than the context.
        """

        def limit_slots(count: int) -> int:
            return count if max_slot_count is None else min(count, max_slot_count)

        def create_history(pointer: Pointer, width: int) -> PointerHistory:
            shape = (batch_size, limit_slots(pointer.size + 1))
            ids = torch.full(shape, EMPTY_ID, device=self.device)
            return PointerHistory(ids.new_zeros(*shape, width, dtype=dtype), ids)

        dtype = matmul_dtype or self.embedding.tables[0].dtype
        widths = [
            (self.copy_head, self.copy_head and self.copy_head.width),
            (neural_cache, self._d_model),
        ]
        return RecurrentState(
            context,
            neural_cache,
            self.body.create_memory(batch_size, limit_slots(context.mem_len), dtype, self.training),
            torch.zeros(batch_size, dtype=torch.long, device=self.device),
            [create_history(pointer, width) for pointer, width in widths if pointer and width],
            has_empty_slots=max_slot_count != 0,
        )

    def forward(
        self,
        input_ids: Tensor,
        state: RecurrentState,
        output_length: int | None = None,
        *,
        missing_length: int = 0,
        capacities: Capacities | None = None,
        cache: KeyValueCache | None = None,
        is_compiled: bool = False,
    ) -> tuple[ModelOutput, RecurrentState]:
        """Read `input_ids`, [batch, length], and return the output and the next state.

        `output_length`: the output covers this many last positions; the others are context only.
        `missing_length`: the number of tokens by which these inputs fall short of a full segment.
        `capacities`: without them, the adaptive embedding reads them from `input_ids` on the host.
        `cache`: the inputs continue the segment that it holds, and the layer memory stays as it is.
        `is_compiled`: run the regions through `torch.compile`.
        """
        uses_cpu_kernels = dispatch.should_use_cpu_kernel(input_ids)
        if uses_cpu_kernels and not is_compiled:
            state = state.drop_empty_slots()
        run_layer = dispatch.run_compiled if is_compiled else dispatch.run_eagerly
        # Sparse gradients cannot be compiled, and the CPU's loss kernels beat the compiler's.
        run_region = dispatch.run_eagerly if uses_cpu_kernels or self.head.sampler else run_layer
        head_tables = None
        if self.training and self.embedding.has_sparse_gradients:
            # Autograd runs the newest node first, so these aliases delay the head's gradients
            # until the embedding's sparse ones exist. Only in that order are they added in place.
            head_tables = [table[...] for table in self.head.tables]

        embedded = run_region(LanguageModel._embed_inputs, self, input_ids, capacities)
        hidden, memory, valid_length = self.body(embedded, state, missing_length, cache, run_layer)
        if output_length is not None and output_length < input_ids.shape[1]:
            hidden, input_ids = hidden[:, -output_length:], input_ids[:, -output_length:]
        attentions, histories = [], []
        pointers: list[Pointer] = [
            pointer for pointer in (self.copy_head, state.neural_cache) if pointer
        ]
        for pointer, history in zip(pointers, state.histories, strict=True):
            attention, history = run_region(
                Pointer.build_attention, pointer, hidden, input_ids, history, state.has_empty_slots
            )
            attentions.append((pointer, attention))
            histories.append(history)
        return (
            ModelOutput(hidden, self.head, self.edge_dropout, head_tables, attentions, run_region),
            RecurrentState(
                state.context,
                state.neural_cache,
                memory,
                valid_length,
                histories,
                state.has_empty_slots,
            ),
        )

    def _embed_inputs(self, input_ids: Tensor, capacities: Capacities | None) -> Tensor:
        embedded: Tensor = self.edge_dropout(self.embedding(input_ids, capacities))
        return embedded

    def count_context_tokens(self, context: ContextConfig, neural_cache: NeuralCache | None) -> int:
        """Return the number of tokens before a segment's inputs that can affect its output."""
        sizes = [pointer.size + 1 for pointer in (self.copy_head, neural_cache) if pointer]
        # A pointer's oldest key needs the context of its own segment.
        segment_count = -(-max(sizes, default=0) // context.bptt)
        return (segment_count + self.body.count_context_segments(context)) * context.bptt

    def get_parameter_roles(self) -> dict[Tensor, ParameterRole]:
        roles: dict[Tensor, ParameterRole] = {
            parameter: ParameterRole.OTHER_MATRIX if parameter.ndim > 1 else ParameterRole.VECTOR
            for parameter in self.parameters()
        }
        roles |= dict.fromkeys(self.body.list_hidden_matrices(), ParameterRole.HIDDEN_MATRIX)
        if self.embedding.has_sparse_gradients:
            roles |= dict.fromkeys(self.embedding.tables, ParameterRole.SPARSE_TABLE)
        head_role = ParameterRole.SPARSE_TABLE if self.head.sampler else ParameterRole.OTHER_MATRIX
        return roles | dict.fromkeys(self.head.tables, head_role)

    def get_sparse_parameters(self) -> dict[str, nn.Parameter]:
        """Return those whose gradients are sparse. A tied one appears under each of its names."""
        roles, named = self.get_parameter_roles(), self.named_parameters(remove_duplicate=False)
        return {name: p for name, p in named if roles[p] is ParameterRole.SPARSE_TABLE}

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Switching visits every submodule, so it is skipped if the model is in that mode."""
        if not self.training:
            yield
            return
        self.eval()
        try:
            yield
        finally:
            self.train()


class TransformerLM(LanguageModel):
    backbone_type = TransformerBackbone


class MemTransformerLM(LanguageModel):
    backbone_type = TransformerXLBackbone


def build_model(config: ModelConfig, vocab_size: int, segment_length: int) -> LanguageModel:
    model: LanguageModel = MODEL_KINDS[config.kind](config, vocab_size, segment_length)
    return model


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
