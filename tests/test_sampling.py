"""Sampling of the next token: temperature, top-k, top-p and lazily computed clusters."""

import numpy as np
import pytest
import torch

from lmtrain.inference.generation import Sampler
from lmtrain.models.output import ClusterDistribution

PROBS = [0.05, 0.25, 0.5, 0.15, 0.05]
# A cluster's `log_mass` includes its banned words, so it is only an upper bound.
BANNED_IDS = [2]


def build_clusters(starts, computed_starts):
    """Split `PROBS` at `starts`. Computing a cluster appends its start to `computed_starts`."""

    def build_cluster(start, log_probs):
        def compute_log_probs():
            computed_starts.append(start)
            return log_probs.clone()

        return ClusterDistribution(start, log_probs.logsumexp(0).item(), compute_log_probs)

    return list(map(build_cluster, starts, torch.tensor(PROBS).log().tensor_split(starts[1:])))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected_probs"),
    [
        (1, None, None, [0.1, 0.5, 0, 0.3, 0.1]),
        (0, None, None, [0, 1, 0, 0, 0]),
        (1e-300, None, None, [0, 1, 0, 0, 0]),
        (0.5, None, None, [1 / 36, 25 / 36, 0, 9 / 36, 1 / 36]),
        (2, None, None, np.sqrt([1, 5, 0, 3, 1]) / np.sqrt([1, 5, 0, 3, 1]).sum()),
        (1, 2, None, [0, 5 / 8, 0, 3 / 8, 0]),
        (1, 99, 1, [0.1, 0.5, 0, 0.3, 0.1]),
        (1, None, 0.6, [0, 5 / 8, 0, 3 / 8, 0]),
        (1, 2, 0.6, [0, 1, 0, 0, 0]),
        (1, None, 1e-9, [0, 1, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("starts", [[0], [0, 1, 3], [0, 2, 3]])
def test_sample_frequencies_match_filtered_distribution(
    temperature, top_k, top_p, expected_probs, starts
):
    sampler, clusters = Sampler(temperature, top_k, top_p, seed=0), build_clusters(starts, [])
    sampled_ids = [sampler.sample_token(clusters, BANNED_IDS) for _ in range(3000)]
    frequencies = np.bincount(sampled_ids, minlength=5) / 3000
    assert frequencies == pytest.approx(expected_probs, abs=0.025)
    assert (frequencies == 0).tolist() == [prob == 0 for prob in expected_probs]


@pytest.mark.parametrize("temperature", [0, 0.7, 1])
def test_sampling_rarely_computes_low_probability_cluster(temperature):
    sampler, computed_starts = Sampler(temperature, None, None, seed=0), []
    clusters = build_clusters([0, 4], computed_starts)
    for _ in range(200):
        sampler.sample_token(clusters, BANNED_IDS)
    assert computed_starts.count(4) < 40
