"""Losses and gradients against the original Transformer-XL. parity/README.md has the format."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ATTENTION_KINDS

from lmtrain.config.resolution import restore_config
from lmtrain.models.language_model import MemTransformerLM

CASES = [
    "absolute_learned_per_layer",
    "absolute_sinusoid",
    "learned_relative",
    "relative_adaptive_div1",
    "relative_adaptive_div2_prenorm",
    "relative_full_softmax",
    "relative_projected_untied",
    "relative_same_length_clamped",
]
ORIGINAL_LAYER_MODULES = {
    "attention.positions.distance": "dec_attn.r_net",
    "attention.output": "dec_attn.o_net",
    "attention_norm": "dec_attn.layer_norm",
    "expand": "pos_ff.CoreNet.0",
    "contract": "pos_ff.CoreNet.3",
    "feed_forward_norm": "pos_ff.layer_norm",
}
ORIGINAL_CLUSTER_PARAMETERS = {
    "embedding.tables": "word_emb.emb_layers.{}.weight",
    "embedding.projections": "word_emb.emb_projs.{}",
    "head.tables": "crit.out_layers.{}.weight",
    "head.biases": "crit.out_layers.{}.bias",
    "head.projections": "crit.out_projs.{}",
}
ORIGINAL_SHARED_PARAMETERS = {"content_bias": "r_w_bias", "distance_bias": "r_r_bias"}


def get_original_tensor(name, tensors, config):
    """Return the part of the original's `tensors` that corresponds to the parameter `name`."""
    if match := re.fullmatch(r"body\.layers\.(\d+)\.attention\.positions\.(\w+)", name):
        layer_index, attribute = int(match[1]), match[2]
        if config.attention == "learned_absolute":
            return tensors["r_emb"][layer_index].flatten(1)
        if attribute == "content_bias":
            return tensors["r_w_bias"][layer_index]
        return tensors[{"table": "r_emb", "biases": "r_bias"}[attribute]][layer_index].flip(0)
    if match := re.fullmatch(r"body\.(layers\.\d+)\.(.+)\.(weight|bias)", name):
        layer, module, attribute = match.groups()
        if module in ORIGINAL_LAYER_MODULES:
            return tensors[f"{layer}.{ORIGINAL_LAYER_MODULES[module]}.{attribute}"]
        is_query = module == "attention.query"
        if f"{layer}.dec_attn.q_net.weight" in tensors:
            return tensors[f"{layer}.dec_attn.{'q_net' if is_query else 'kv_net'}.weight"]
        qkv_weight = tensors[f"{layer}.dec_attn.qkv_net.weight"]
        query_size = config.n_head * config.d_head
        return qkv_weight[:query_size] if is_query else qkv_weight[query_size:]
    if match := re.fullmatch(r"(.+)\.(\d+)", name):
        list_name, cluster = match[1], int(match[2])
        name_template = ORIGINAL_CLUSTER_PARAMETERS[list_name]
        if config.div_val > 1 or list_name == "head.projections":
            return tensors[name_template.format(cluster)]
        shared_tensor = tensors[name_template.format(0)]
        if list_name == "embedding.projections":
            return shared_tensor
        return shared_tensor.tensor_split(config.cutoffs)[cluster]
    if name.startswith("head.gate_"):
        return tensors[name.replace("head.gate_", "crit.cluster_")].flip(0)
    return tensors[ORIGINAL_SHARED_PARAMETERS[name.removeprefix("body.shared.")]]


def load_tensors(archive, prefix):
    keys = [key for key in archive if key.startswith(prefix)]
    return {key.removeprefix(prefix): torch.tensor(archive[key]).float() for key in keys}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_match_original_transformer_xl(case, device):
    archive = np.load(Path(__file__).parent / "parity" / f"{case}.npz")
    arguments = json.loads(str(archive["config"]))
    vocab_size, bptt = arguments.pop("n_token"), arguments.pop("tgt_len")
    arguments["attention"] = ATTENTION_KINDS[arguments.pop("attn_type")]
    arguments["tied"] = arguments.pop("tie_weight")
    settings = {f"model.{name}": value for name, value in arguments.items()}
    config = restore_config(settings, ["model.dropout=0", f"train.bptt={bptt}"])
    weights, gradients = load_tensors(archive, "weight/"), load_tensors(archive, "grad/")
    model = MemTransformerLM(config.model, vocab_size, bptt).to(device)
    model.load_state_dict(
        {name: get_original_tensor(name, weights, config.model) for name in model.state_dict()}
    )

    tokens = torch.tensor(archive["tokens"], device=device).T
    state, segment_losses = model.init_state(len(tokens), config.train_context), []
    for input_ids, targets in zip(
        tokens[:, :-1].split(bptt, 1), tokens[:, 1:].split(bptt, 1), strict=True
    ):
        output, state = model(input_ids, state)
        segment_losses.append(output.compute_token_losses(targets))
    losses = torch.cat(segment_losses, 1)
    losses.mean().backward()

    tolerances = {"rtol": 0, "atol": 1e-5}
    torch.testing.assert_close(losses.T.cpu().double(), torch.tensor(archive["nll"]), **tolerances)
    parameters = model.named_parameters(remove_duplicate=False)
    actual = {name: parameter.grad.cpu() for name, parameter in parameters}
    expected = {name: get_original_tensor(name, gradients, config.model) for name in actual}
    torch.testing.assert_close(actual, expected, **tolerances)
