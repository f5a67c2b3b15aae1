"""The clustered embedding and softmax. With one cluster, they are the ordinary ones."""

import math
from bisect import bisect_right

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmtrain.config.schema import ModelConfig
from lmtrain.models.clusters import Capacities, Clusters
from lmtrain.models.initialization import create_bias, create_projection, create_weight
from lmtrain.ops import dispatch
from lmtrain.ops.dropout import Dropout
from lmtrain.ops.linear import linear
from lmtrain.ops.losses import compute_cross_entropy, compute_sampled_cross_entropy


class AdaptiveEmbedding(nn.Module):
    """Adaptive input embeddings (Baevski and Auli, 2019)."""

    def __init__(self, config: ModelConfig, clusters: Clusters) -> None:
        super().__init__()
        self.clusters = clusters
        self.word_dropout = Dropout(config.word_dropout)
        self.allows_sparse_gradients = config.tied
        """True where a lookup's gradient is added to a dense tensor: the head's gradient of a tied
        table or, under plain SGD, the table itself."""
        self._requires_sparse_gradients = config.sample_softmax > 0
        self._scale = config.embed_scale or math.sqrt(config.d_model)
        # One table per cluster even at equal widths: the gradient of a slice of a shared table
        # would have the size of the whole table.
        self.tables = nn.ParameterList(
            create_weight(config, size, width)
            for size, width in zip(clusters.sizes, clusters.widths, strict=True)
        )
        self.projections = nn.ParameterList()
        self._is_projected = config.projected
        if config.projected:
            by_width = {w: create_projection(config, w) for w in dict.fromkeys(clusters.widths)}
            self.projections.extend(by_width[width] for width in clusters.widths)

    @property
    def has_sparse_gradients(self) -> bool:
        """Optional only on a CPU, because coalescing a sparse tensor synchronizes a GPU."""
        return self._requires_sparse_gradients or (
            self.allows_sparse_gradients and dispatch.should_use_cpu_kernel(self.tables[0])
        )

    def forward(self, ids: Tensor, capacities: Capacities | None = None) -> Tensor:
        """Map `ids`, [batch, length], to vectors, [batch, length, d_model]."""
        flat_ids = ids.flatten()
        if len(self.clusters) == 1:
            vectors = self._look_up_rows(0, flat_ids)
        elif ids.numel() == 1 and not self.training and dispatch.should_use_cpu_kernel(ids):
            # In decoding, routing would cost more than the lookup.
            cluster = bisect_right(self.clusters.starts, int(ids)) - 1
            vectors = self._look_up_rows(cluster, flat_ids - self.clusters.starts[cluster])
        else:
            routing = self.clusters.route_tokens(flat_ids, capacities)
            by_cluster = [self._look_up_rows(i, rows) for i, rows in enumerate(routing.row_indices)]
            vectors = routing.restore_token_order(by_cluster)
        vectors = vectors.view(*ids.shape, -1) * self._scale
        if self.word_dropout.rate:
            word_scales = self.word_dropout(vectors.new_ones(self.clusters.vocab_size))
            vectors = vectors * word_scales[ids, None]
        return vectors

    def _look_up_rows(self, cluster: int, rows: Tensor) -> Tensor:
        table: Tensor = self.tables[cluster]
        if torch.is_grad_enabled() and self.has_sparse_gradients:
            vectors = F.embedding(rows, table, sparse=True)
        else:
            vectors = table.index_select(0, rows)
        if not self._is_projected:
            return vectors
        # The residual stream keeps the weights' dtype under autocast.
        return linear(vectors, self.projections[cluster]).to(vectors.dtype)


class LogUniformSampler:
    """Draws id k with probability log((k + 2) / (k + 1)) / log(vocab_size + 1)."""

    def __init__(self, vocab_size: int, sample_count: int) -> None:
        self._vocab_size = vocab_size
        self._log_range = math.log1p(vocab_size)
        self._draw_count = 2 * sample_count  # duplicates are discarded

    def sample_ids(self, seed: tuple[int, ...]) -> Tensor:
        """Return distinct ids in increasing order."""
        uniform = np.random.Generator(np.random.PCG64(seed)).random(self._draw_count)
        ids = np.expm1(uniform * self._log_range).astype(np.int64)
        return torch.from_numpy(np.unique(ids.clip(max=self._vocab_size - 1)))

    def compute_log_expected_counts(self) -> Tensor:
        """Return each id's log-probability of being in a sample, [vocab_size]."""
        ranks = torch.arange(1, self._vocab_size + 1, dtype=torch.float64)
        draw_probs = (1 / ranks).log1p() / self._log_range
        return (-(self._draw_count * (-draw_probs).log1p()).expm1()).log().float()


class AdaptiveSoftmax(nn.Module):
    """The adaptive softmax (Grave et al., 2017), optionally sampled (Jean et al., 2015).

    The first softmax covers the frequent words, then one gate for each tail cluster. A tail word's
    probability is that of its gate times its own within the cluster.
    """

    log_expected_counts: Tensor

    def __init__(self, config: ModelConfig, embedding: AdaptiveEmbedding) -> None:
        super().__init__()
        self.clusters = clusters = embedding.clusters
        self.tables = nn.ParameterList(
            table if config.tied else create_weight(config, *table.shape)
            for table in embedding.tables
        )
        self.biases = nn.ParameterList(map(create_bias, clusters.sizes))
        self.projections = nn.ParameterList(
            projection if is_tied else create_projection(config, projection.shape[1])
            for projection, is_tied in zip(embedding.projections, config.tie_projs, strict=False)
        )
        self._is_projected = config.projected
        self._gate_count = len(clusters) - 1
        if self._gate_count:
            self.gate_weight = create_weight(config, self._gate_count, clusters.widths[0])
            self.gate_bias = create_bias(self._gate_count)
        self.sampler = None
        if config.sample_softmax:
            self.sampler = LogUniformSampler(clusters.vocab_size, config.sample_softmax)
            counts = self.sampler.compute_log_expected_counts()
            self.register_buffer("log_expected_counts", counts, persistent=False)

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        capacities: Capacities | None = None,
        sampled_ids: Tensor | None = None,
        tables: list[Tensor] | None = None,
    ) -> Tensor:
        """Return the loss of each of `targets`, [...], given `hidden`, [..., d_model].

        With `sampled_ids`, each softmax covers only those words, its gates and the target.
        `tables` are aliases of `self.tables`.
        """
        tables = tables or list(self.tables)
        hidden, ids = hidden.flatten(0, -2), targets.flatten()
        if not self._gate_count:
            return self._compute_losses(0, tables[0], hidden, ids, sampled_ids).view(targets.shape)
        routing = self.clusters.route_tokens(ids, capacities)
        tail_losses, first_targets = [hidden.new_zeros(len(routing.row_indices[0]))], ids
        for cluster in range(1, len(self.clusters)):
            gate_id = self.clusters.sizes[0] + cluster - 1
            first_targets = first_targets.masked_fill(ids >= self.clusters.starts[cluster], gate_id)
            inputs = hidden.index_select(0, routing.token_indices[cluster])
            rows = routing.row_indices[cluster]
            tail_losses.append(
                self._compute_losses(cluster, tables[cluster], inputs, rows, sampled_ids)
            )
        losses = self._compute_losses(0, tables[0], hidden, first_targets, sampled_ids)
        return (routing.restore_token_order(tail_losses) + losses).view(targets.shape)

    @torch.no_grad()
    def initialize_biases(self, word_counts: Tensor) -> None:
        """Set the biases so that zero hidden states give the distribution of `word_counts`."""
        by_cluster = word_counts.split(self.clusters.sizes)
        for bias, counts in zip(self.biases, by_cluster, strict=True):
            bias.copy_((counts / counts.mean()).log())
        if self._gate_count:
            totals = torch.stack([counts.sum() for counts in by_cluster[1:]])
            self.gate_bias.copy_((totals / by_cluster[0].mean()).log())

    def compute_log_probs(self, hidden: Tensor) -> Tensor:
        """Map `hidden`, [..., d_model], to log-probabilities, [..., vocab_size]."""
        first_log_probs, gate_log_probs = self.compute_first_log_probs(hidden)
        tails = (
            self.compute_tail_log_probs(cluster, hidden) + gate_log_probs[..., cluster - 1, None]
            for cluster in range(1, len(self.clusters))
        )
        return torch.cat([first_log_probs, *tails], dim=-1)

    def compute_first_log_probs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of the first cluster's words, and of each tail cluster."""
        inputs = self._project_hidden(0, hidden)
        logits = linear(inputs, self.tables[0], self.biases[0])
        if self._gate_count:
            logits = torch.cat([logits, linear(inputs, self.gate_weight, self.gate_bias)], dim=-1)
        log_probs, word_count = logits.log_softmax(-1), self.clusters.sizes[0]
        return log_probs[..., :word_count], log_probs[..., word_count:]

    def compute_tail_log_probs(self, cluster: int, hidden: Tensor) -> Tensor:
        """Return the log-probabilities of the words of `cluster`, conditional on the cluster."""
        inputs = self._project_hidden(cluster, hidden)
        return linear(inputs, self.tables[cluster], self.biases[cluster]).log_softmax(-1)

    def _compute_losses(
        self, cluster: int, table: Tensor, hidden: Tensor, rows: Tensor, sampled_ids: Tensor | None
    ) -> Tensor:
        inputs, bias = self._project_hidden(cluster, hidden), self.biases[cluster]
        if sampled_ids is None:
            return compute_cross_entropy(inputs, *self._append_gates(cluster, table, bias), rows)
        start, size = self.clusters.starts[cluster], self.clusters.sizes[cluster]
        gates = torch.arange(size, size + (0 if cluster else self._gate_count), device=rows.device)
        samples = sampled_ids[(sampled_ids >= start) & (sampled_ids < start + size)] - start
        negative_rows = torch.cat([samples, gates])
        # Only these rows are read, so only they get a gradient. The gates sort last.
        used_rows, indices = torch.cat([negative_rows, rows]).unique(return_inverse=True)
        word_rows = used_rows[: len(used_rows) - len(gates)]
        weight = F.embedding(word_rows, table, sparse=True)
        bias = bias.index_select(0, word_rows) - self.log_expected_counts[start + word_rows]
        negative_ids, targets = indices.split([len(negative_rows), len(rows)])
        layer = self._append_gates(cluster, weight, bias)
        return compute_sampled_cross_entropy(inputs, *layer, targets, negative_ids)

    def _append_gates(self, cluster: int, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        if cluster or not self._gate_count:
            return weight, bias
        return torch.cat([weight, self.gate_weight]), torch.cat([bias, self.gate_bias])

    def _project_hidden(self, cluster: int, hidden: Tensor) -> Tensor:
        return linear(hidden, self.projections[cluster].T) if self._is_projected else hidden
