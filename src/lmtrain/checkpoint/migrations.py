"""Upgrading the contents of a checkpoint from any released format to the current one."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from lmtrain.checkpoint.checksums import compute_checksum

CheckpointContents = dict[str, Any]
# The config keys that each format first required. In an older one they have their defaults. This
# omits the keys that a migration sets, and those that apply only to a kind of the same format.
_CONFIG_KEYS_BY_FORMAT = {
    2: "model.attention model.ext_len model.sample_softmax train.batch_chunk train.devices "
    "train.gpu0_bsz train.loss_scale train.varlen eval.ext_len eval.stride",
    3: "data.max_vocab train.early_stop train.init_from",
    4: "train.prompt train.tensorboard",
    5: "model.copy_len model.edge_dropout model.embed_scale model.final_norm model.segment_dropout "
    "model.unigram_init model.word_dropout train.average eval.cache_sharpness eval.cache_size "
    "eval.cache_weight",
    6: "train.cuda_graph",
}


def list_later_config_keys(format_version: int) -> list[str]:
    """Return the config keys that a migrated checkpoint of `format_version` may lack."""
    later_keys = (keys for since, keys in _CONFIG_KEYS_BY_FORMAT.items() if since > format_version)
    return " ".join(later_keys).split()


def migrate_contents(contents: CheckpointContents, format_version: int) -> dict[str, Any]:
    """Upgrade `contents` in place. Return, by digest, the attachments that were moved out of it."""
    attachments: dict[str, Any] = {}
    for migration in _MIGRATIONS[format_version - 1 :]:
        try:
            attachments |= migration(contents) or {}
        except KeyError as error:
            raise ValueError(f"{error} is missing, for format_version {format_version}") from None
        except (AttributeError, IndexError, RuntimeError, TypeError) as error:
            raise ValueError(f"it is not of format_version {format_version}: {error}") from None
    return attachments


def _add_entries(entries: dict[str, Any], new_entries: dict[str, Any]) -> None:
    """Reject an existing key, which shows that the file's `format_version` is wrong."""
    for key, value in new_entries.items():
        if key in entries:
            raise ValueError(f"{key} is from a later format than its format_version")
        entries[key] = value


def _upgrade_format_1(contents: CheckpointContents) -> None:
    def rename_parameter(name: str) -> str:
        name = re.sub(r"^body\.(content_bias|distance_bias)$", r"body.shared.\1", name)
        return name.replace(".attention.distance.", ".attention.positions.distance.")

    _add_entries(contents["config"], {"train.precision": "fp32"})
    contents["weights"] = {rename_parameter(k): v for k, v in contents["weights"].items()}
    if training := contents["training"]:
        training["optimizer"] = {rename_parameter(k): v for k, v in training["optimizer"].items()}
        training["batches"]["epoch"] = training["progress"]["epoch"]
        training["random"] = [training["random"]]
        training["loss_scale"] = None
        training["progress"] |= {"validation_owed": False, "skips_in_a_row": 0}
        training["tally"] |= {"skipped_steps": 0, "tokens_without_loss": 0}
        training["plateau"]["since_best"] = 0
        if contents["config"]["scheduler.kind"] != "dev_perf":
            training["plateau"] |= {"stalls": 0, "cuts": 0}


def _upgrade_format_2(contents: CheckpointContents) -> None:
    _add_entries(contents["config"], {"data.normalize": False, "data.lines": "verbatim"})


def _upgrade_format_3(contents: CheckpointContents) -> None:
    _add_entries(contents["config"], {"train.compile": False})


def _upgrade_format_4(contents: CheckpointContents) -> None:
    _add_entries(contents, {"cache": None})
    if training := contents["training"]:
        training["unaveraged"] = None


def _upgrade_format_5(contents: CheckpointContents) -> None:
    if not (training := contents["training"]):
        return
    training["metric_accumulator"] = training.pop("tally")
    for section, new_names in _FORMAT_6_FIELD_NAMES.items():
        training[section] = {new_names.get(k, k): v for k, v in training[section].items()}
    # `memory` was empty, or each layer's filled slots followed by the copy head's keys and words.
    memory, training["recurrent_state"] = training.pop("memory"), None
    if not memory:
        return
    batch_size, histories = len(memory[0]), []
    if contents["config"].get("model.copy_len"):
        *memory, keys, word_ids = memory
        # The first slot's id is never scored, and only marks the slot as filled.
        histories.append({"keys": keys, "ids": F.pad(word_ids, (1, 0))})
    valid_length = torch.full((batch_size,), memory[0].shape[1] if memory else 0)
    training["recurrent_state"] = {
        "layer_memory": memory,
        "valid_length": valid_length,
        "histories": histories,
    }


def _upgrade_format_6(contents: CheckpointContents) -> dict[str, Any]:
    attachments = {}

    def move_to_attachment(value: Any) -> str:
        digest = compute_checksum(value)
        attachments[digest] = value
        return digest

    copy_head_values = {"copy_exclude": 0, "context_dropout": 0.0, "softmax_loss_weight": 0.0}
    _add_entries(contents["config"], {f"model.{k}": v for k, v in copy_head_values.items()})
    _add_entries(contents, {"sketch_digest": None, "valid_unknown_rate": None})
    if hashes := contents.pop("seen", None):
        if not all(type(value) is int and 0 <= value < 2**64 - 1 for value in hashes):
            raise ValueError("seen is not a list of hashes")
        sketches = {
            "by_vocab_size": {len(contents["vocabulary"]): hashes},
            "is_complete": True,
            "repeat_rates": {},
        }
        contents["sketch_digest"] = move_to_attachment(sketches)
    if training := contents["training"]:
        training["progress"]["reserved_seconds"] = training["progress"]["setup_seconds"] = 0.0
        state = training.pop("recurrent_state")
        if state and {part.shape[:1] for part in tree_leaves(state)} != {
            state["valid_length"].shape
        }:
            raise ValueError("training.recurrent_state has tensors of different batch sizes")
        training["recurrent_state_digest"] = None if state is None else move_to_attachment(state)
        optimizer = dict.fromkeys(contents["weights"]) | training["optimizer"]
        training["optimizer"] = {name: state or None for name, state in optimizer.items()}
    return attachments


_FORMAT_6_FIELD_NAMES = {
    "progress": {"validation_owed": "validation_pending", "skips_in_a_row": "consecutive_skips"},
    "plateau": {
        "since_best": "validations_since_best",
        "stalls": "stall_count",
        "cuts": "decay_count",
    },
    "metric_accumulator": {
        "steps": "step_count",
        "tokens": "token_count",
        "skipped_steps": "skipped_step_count",
    },
}
_MIGRATIONS: list[Callable[[CheckpointContents], dict[str, Any] | None]] = [
    _upgrade_format_1,
    _upgrade_format_2,
    _upgrade_format_3,
    _upgrade_format_4,
    _upgrade_format_5,
    _upgrade_format_6,
]
