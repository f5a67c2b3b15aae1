"""Transformer-XL against its definition, one position and one head at a time, in float64.

The definition counts positions from the start of the column and looks up memory by position, so
it shares no shifting, masking or slicing logic with the model.
"""

import math

import numpy as np
import pytest
import torch
from helpers import ATTENTION_KINDS, VOCAB_SIZE, build_small_model, build_split

from lmtrain.data.batching import EvaluationColumns

CONTEXT_OVERRIDES = {
    "no-memory": "model.mem_len=0",
    "memory": "model.mem_len=5",
    "extended": "model.mem_len=0 model.ext_len=2",
    "memory-extended": "model.mem_len=4 model.ext_len=2",
    "ext-len-above-bptt": "model.mem_len=2 model.ext_len=5",
    "same-length": "model.mem_len=4 model.ext_len=1 model.same_length=true",
    "clamped": "model.mem_len=5 model.clamp_len=3",
    "longer-than-training": "model.mem_len=1 eval.mem_len=7 eval.bptt=4",
}
UNSUPPORTED_COMBINATIONS = [
    ("learned_absolute", "clamped"),
    ("learned_absolute", "longer-than-training"),
    ("rotary", "clamped"),
]


def compute_sinusoid(position, width):
    angles = [position / 10000 ** (2 * index / width) for index in range(width // 2)]
    return torch.tensor([*map(math.sin, angles), *map(math.cos, angles)], dtype=torch.float64)


class BruteForceModel:
    """Evaluates the definition with the parameters of `model`."""

    def __init__(self, model, config):
        self.model, self.config, self.context = model, config.model, config.eval_context

    def clamp_distance(self, distance):
        return min(distance, self.context.clamp_len) if self.context.clamp_len > 0 else distance

    def add_position(self, layer_index, vector, distance_to_end):
        if self.config.attention == "absolute" and layer_index == 0:
            return vector + compute_sinusoid(self.clamp_distance(distance_to_end), len(vector))
        if self.config.attention == "learned_absolute":
            table = self.model.body.layers[layer_index].attention.positions.table
            return vector + table[-1 - distance_to_end]
        return vector

    def compute_score(self, scheme, head, query, key, distance):
        distance, shared = self.clamp_distance(distance), self.model.body.shared
        if self.config.attention == "relative":
            vectors = scheme.distance(compute_sinusoid(distance, self.config.d_model))
            vector = vectors.chunk(self.config.n_head)[head]
            content_score = (query + shared["content_bias"][head]) @ key
            return content_score + (query + shared["distance_bias"][head]) @ vector
        if self.config.attention == "learned_relative":
            row = min(distance, len(scheme.table) - 1)
            content_score = (query + scheme.content_bias[head]) @ key
            return content_score + query @ scheme.table[row, head] + scheme.biases[row, head]
        if self.config.attention == "rotary":
            sines, cosines = compute_sinusoid(distance, len(key)).chunk(2)
            query, key = (torch.complex(*vector.chunk(2)) for vector in (query, key))
            return (query.conj() * key * torch.complex(cosines, sines)).sum().real
        return query @ key

    def apply_module(self, module, vector):
        """Rotary memory holds keys and values, so it gives `module` no gradient."""
        is_cached = self.config.attention == "rotary" and not vector.requires_grad
        return module(vector).detach() if is_cached else module(vector)

    def compute_attention(self, attention, visible_inputs):
        """The last of `visible_inputs` is at the query's position."""
        head_count = self.config.n_head
        key_values_by_distance = [
            self.apply_module(attention.key_value, vector).chunk(2 * head_count)
            for vector in reversed(visible_inputs)
        ]
        head_outputs = []
        for head, query in enumerate(attention.query(visible_inputs[-1]).chunk(head_count)):
            scores = [
                self.compute_score(attention.positions, head, query, key_values[head], distance)
                for distance, key_values in enumerate(key_values_by_distance)
            ]
            probs = (torch.stack(scores) / math.sqrt(self.config.d_head)).softmax(0)
            values = [key_values[head_count + head] for key_values in key_values_by_distance]
            head_outputs.append(probs @ torch.stack(values))
        return attention.output(torch.cat(head_outputs))

    def compute_layer_output(self, layer, visible_inputs):
        def run_feed_forward(vector):
            return layer.contract(layer.expand(vector).relu())

        if self.config.pre_lnorm:
            normalized = [self.apply_module(layer.attention_norm, x) for x in visible_inputs]
            hidden = visible_inputs[-1] + self.compute_attention(layer.attention, normalized)
            return hidden + run_feed_forward(layer.feed_forward_norm(hidden))
        attended = self.compute_attention(layer.attention, visible_inputs)
        hidden = layer.attention_norm(visible_inputs[-1] + attended)
        return layer.feed_forward_norm(hidden + run_feed_forward(hidden))

    def select_visible_inputs(self, inputs_by_position, query_position):
        window = self.context.mem_len if self.context.same_length else math.inf
        return [
            vector
            for position, vector in inputs_by_position.items()
            if 0 <= query_position - position < window
        ]

    def compute_losses(self, ids):
        model, context, losses = self.model, self.context, []
        layer_inputs = [{} for _ in model.body.layers]  # by position, as most recently computed
        for target_start in range(0, len(ids) - 1, context.bptt):
            end = min(target_start + context.bptt, len(ids) - 1)
            start = max(0, target_start - context.ext_len)
            memory_positions = range(max(0, start - context.mem_len), start)
            hidden = {
                position: model.embedding(ids[None, position, None])[0, 0]
                for position in range(start, end)
            }
            for layer_index, layer in enumerate(model.body.layers):
                stored_inputs = layer_inputs[layer_index]
                memory = {
                    position: stored_inputs[position].detach() for position in memory_positions
                }
                stored_inputs.update(hidden)
                inputs = {
                    position: self.add_position(layer_index, vector, end - 1 - position)
                    for position, vector in (memory | hidden).items()
                }
                for position in range(start, end):
                    visible_inputs = self.select_visible_inputs(inputs, position)
                    hidden[position] = self.compute_layer_output(layer, visible_inputs)
            for position in range(target_start, end):
                losses.append(-model.head.compute_log_probs(hidden[position])[ids[position + 1]])
        return torch.stack(losses)


@pytest.mark.parametrize("pre_lnorm", [False, True])
@pytest.mark.parametrize(
    ("attention", "context"),
    [
        (attention, context)
        for attention in ATTENTION_KINDS
        for context in CONTEXT_OVERRIDES
        if (attention, context) not in UNSUPPORTED_COMBINATIONS
    ],
)
def test_losses_and_gradients_match_definition(attention, context, pre_lnorm):
    model, config = build_small_model(
        f"model.attention={attention}",
        f"model.pre_lnorm={pre_lnorm}",
        f"model.d_head={6 if attention == 'rotary' else 5}",
        *f"train.bptt=3 eval.batch_size=1 {CONTEXT_OVERRIDES[context]}".split(),
    )
    parameters = list(model.double().parameters())
    for parameter in parameters:  # an unused bias would go undetected at its initial value of 0
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    ids = np.random.default_rng(0).integers(VOCAB_SIZE, size=14, dtype=np.int32)
    split = build_split(ids, start_id=3, unknown_id=0)
    # The mode in which a state is created determines whether it holds inputs or keys and values.
    training_state = model.init_state(1, config.eval_context)
    evaluation_state = model.eval().init_state(1, config.eval_context)

    def compute_model_losses(state):
        segment_losses = []
        columns = EvaluationColumns(split, config, priming_length=0)
        for index in range(columns.batch_count):
            input_ids, targets = columns.get_batch(index, range(1)).batch
            output, state = model(input_ids, state, targets.shape[1])
            segment_losses.append(output.compute_token_losses(targets)[0])
        return torch.cat(segment_losses)

    actual = compute_model_losses(training_state)
    expected = BruteForceModel(model, config).compute_losses(torch.tensor([3, *ids]))
    torch.testing.assert_close(actual, expected)
    with torch.no_grad():
        torch.testing.assert_close(compute_model_losses(evaluation_state), expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), parameters),
        torch.autograd.grad(expected.sum(), parameters),
    )
