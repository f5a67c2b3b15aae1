"""The peer models, sized from a config.

`forward` takes [batch, length] inputs and targets and the memory, and returns the loss and the
next memory.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

from lmtrain.models.positions import compute_sinusoids

_TUTORIAL_MAX_LENGTH = 5000
_GPT_VOCAB_MULTIPLE = 64
_GPT_INIT_STD = 0.02


class TutorialTransformer(nn.Module):
    """The PyTorch tutorial's model in plain torch.nn, with `cross_entropy` and a causal mask."""

    def __init__(self, config, context, vocab_size):
        super().__init__()
        model = config.model
        self.embedding = nn.Embedding(vocab_size, model.d_model)
        self.dropout = nn.Dropout(model.dropout)
        layer = nn.TransformerEncoderLayer(
            model.d_model, model.n_head, model.d_inner, model.dropout, norm_first=model.pre_lnorm
        )
        self.encoder = nn.TransformerEncoder(layer, model.n_layer, enable_nested_tensor=False)
        self.output = nn.Linear(model.d_model, vocab_size)
        for weight in (self.embedding.weight, self.output.weight):
            nn.init.uniform_(weight, -model.init_range, model.init_range)
        if model.tied:
            self.output.weight = self.embedding.weight
        self.window_length = context.bptt
        positions = torch.arange(_TUTORIAL_MAX_LENGTH, dtype=torch.float32)
        encodings = compute_sinusoids(positions, model.d_model, interleaved=True)
        self.register_buffer("position_encodings", encodings[:, None])

    def forward(self, inputs, targets, memory):
        logits = self._compute_logits(inputs)
        return F.cross_entropy(logits.flatten(0, 1), targets.T.flatten()), None

    def predict_next_token(self, token, window):
        """Return the log-probabilities after `token`, and the `window` of ids extended by it."""
        if window is not None:
            token = torch.cat([window, token], 1)[:, -self.window_length :]
        return self._compute_logits(token, first_position=-1)[0].log_softmax(-1), token

    def _compute_logits(self, inputs, first_position=0):
        length, width = inputs.shape[1], self.embedding.embedding_dim
        hidden = self.embedding(inputs.T) * math.sqrt(width) + self.position_encodings[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, inputs.device)
        hidden = self.encoder(self.dropout(hidden), mask, is_causal=True)
        return self.output(hidden[first_position:])


class TransformerXL(nn.Module):
    """Wraps `TransfoXLLMHeadModel`, which has only relative attention and the exact softmax."""

    def __init__(self, config, context, vocab_size):
        from transformers import TransfoXLConfig, TransfoXLLMHeadModel

        super().__init__()
        shared_keys = ["n_layer", "n_head", "d_model", "d_head", "d_inner", "d_embed", "cutoffs"]
        shared_keys += ["div_val", "dropout", "dropatt", "pre_lnorm", "proj_init_std"]
        self.model = TransfoXLLMHeadModel(
            TransfoXLConfig(
                vocab_size,
                **{key: config[f"model.{key}"] for key in shared_keys},
                mem_len=context.mem_len,
                same_length=context.same_length,
                clamp_len=context.clamp_len,
                tie_word_embeddings=config.model.tied,
                untie_r=False,
                trainer_compatible=True,
            )
        )
        # Under autocast, the embedding fails to copy half-precision vectors into an fp32 tensor.
        embedding = self.model.transformer.word_emb
        for device_type in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            embedding.forward = torch.autocast(device_type, enabled=False)(embedding.forward)
        if not config.model.cutoffs:
            self.model.crit.register_forward_pre_hook(_cast_to_cpu_autocast_dtype)

    def forward(self, inputs, targets, memory):
        """The model shifts `labels` and skips one target per segment, which is still counted."""
        output = self.model(inputs, mems=memory, labels=inputs)
        return output.loss, output.mems

    def predict_next_token(self, token, memory):
        """Return the log-probabilities after `token`, and the next `memory`."""
        output = self.model(token, mems=memory)
        return output.logits[:, -1], output.mems


def _cast_to_cpu_autocast_dtype(_module, arguments):
    """Prevent a dtype mismatch in `TransfoXLLMHeadModel`'s full softmax under CPU autocast."""
    hidden, *other_arguments = arguments
    if torch.is_autocast_enabled("cpu"):
        hidden = hidden.to(torch.get_autocast_dtype("cpu"))
    return hidden, *other_arguments


class GPT(nn.Module):
    """A pre-norm decoder with learned positions and tied embeddings, and no memory or copy head."""

    def __init__(self, config, context, vocab_size):
        super().__init__()
        model = config.model
        padded_vocab_size = vocab_size + -vocab_size % _GPT_VOCAB_MULTIPLE
        self.embedding = nn.Embedding(padded_vocab_size, model.d_model)
        self.position_embedding = nn.Parameter(torch.empty(context.bptt, model.d_model))
        self.dropout = nn.Dropout(model.dropout)
        self.layers = nn.Sequential(*(_GPTLayer(model) for _ in range(model.n_layer)))
        self.final_norm = nn.LayerNorm(model.d_model)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=_GPT_INIT_STD)

    def forward(self, inputs, targets, memory):
        hidden = self.dropout(self.embedding(inputs) + self.position_embedding[: inputs.shape[1]])
        logits = F.linear(self.final_norm(self.layers(hidden)), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), None


class _GPTLayer(nn.Module):
    def __init__(self, model_config):
        super().__init__()
        width, inner_width = model_config.d_model, model_config.d_inner
        self.head_count, self.attention_dropout = model_config.n_head, model_config.dropatt
        attention_width = self.head_count * model_config.d_head
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * attention_width, bias=False)
        self.attention_output = nn.Linear(attention_width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, inner_width, bias=False),
            nn.GELU(),
            nn.Linear(inner_width, width, bias=False),
        )
        self.dropout = nn.Dropout(model_config.dropout)

    def forward(self, hidden):
        projections = self.query_key_value(self.attention_norm(hidden)).chunk(3, -1)
        # Each is [batch, heads, length, d_head].
        query, key, value = (
            projection.unflatten(-1, (self.head_count, -1)).transpose(1, 2)
            for projection in projections
        )
        dropout_rate = self.attention_dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout_rate, is_causal=True
        )
        hidden = hidden + self.dropout(self.attention_output(attended.transpose(1, 2).flatten(2)))
        return hidden + self.dropout(self.feed_forward(hidden))


PEER_MODELS = {"transformer": TutorialTransformer, "transformer_xl": TransformerXL, "gpt": GPT}
