"""Load and check the inputs of step 0."""

import math
from pathlib import Path

import torch
from tqdm import tqdm

from lmtrain.config.registries import OPTIMIZERS
from lmtrain.config.schema import Config
from lmtrain.data.corpus import OMITTED_PATH, Corpus, load_distributed_corpus, validate_unknown_rate
from lmtrain.data.sources import resolve_absolute_source
from lmtrain.data.statistics import check_training_overlap
from lmtrain.distributed.context import DistributedContext
from lmtrain.errors import InputError
from lmtrain.models.weights import build_meta_model
from lmtrain.runs.checkpoint import Checkpoint
from lmtrain.utils.resources import get_host_memory_bytes
from lmtrain.utils.runtime import select_device

MODEL_SIZE_HINT = (
    "Decrease model.d_model, model.d_inner or model.n_layer, or limit the vocabulary with "
    "data.max_vocab"
)


def resolve_absolute_paths(config: Config) -> dict[str, str]:
    """Return the paths in `config` by key, made absolute so that a run resumes from anywhere."""
    paths = {"data.source": resolve_absolute_source(config.data.source)}
    if config.train.init_from:
        paths["train.init_from"] = str(Path(config.train.init_from).expanduser().absolute())
    return {key: path for key, path in paths.items() if config[key] != OMITTED_PATH}


def make_paths_absolute(config: Config) -> Config:
    return config.replace_values(resolve_absolute_paths(config))


def load_pretrained_checkpoint(
    config: Config, distributed: DistributedContext
) -> Checkpoint | None:
    """Load `train.init_from`, if it is set, without its training state."""

    def load_checkpoint() -> Checkpoint | None:
        if not config.train.init_from:
            return None
        path = Path(config.train.init_from)
        if not path.exists():
            raise InputError(
                f"train.init_from must be an existing checkpoint or run directory, got {path}"
            )
        return Checkpoint.load(path).drop_training_state()

    return distributed.run_on_rank_zero(load_checkpoint)


def load_initial_corpus(
    config: Config, pretrained: Checkpoint | None, distributed: DistributedContext
) -> tuple[Corpus, list[str]]:
    """Return a new run's corpus, whose vocabulary extends that of `pretrained`, and messages."""
    if pretrained is None:
        corpus = load_distributed_corpus(config, distributed)
        validate_unknown_rate(corpus)
        return corpus, []
    _validate_position_count(config, pretrained)
    corpus = load_distributed_corpus(
        config, distributed, vocabulary=pretrained.vocabulary, should_extend=True
    )
    validate_unknown_rate(corpus)
    old_size, new_size = len(pretrained.vocabulary), len(corpus.vocabulary)
    warnings = check_training_overlap(
        corpus, old_size, pretrained.fingerprints, pretrained.sketches, pretrained.path
    )
    message = f"The vocabulary has {old_size:,} pretrained words and {new_size - old_size:,} new."
    return corpus, [message, *warnings]


def _validate_position_count(config: Config, pretrained: Checkpoint) -> None:
    expected = pretrained.config.train_context.max_key_count
    actual = config.train_context.max_key_count
    if config.model.attention.startswith("learned") and actual != expected:
        raise InputError(
            f"train.bptt + model.ext_len + model.mem_len must be {expected}, the number of "
            f"learned positions in {pretrained.path}, got {actual}"
        )


def check_memory_capacity(
    config: Config, vocab_size: int | None, distributed: DistributedContext
) -> None:
    """Reject a model that cannot fit on some rank. `vocab_size=None` assumes the minimum."""

    def check_rank() -> None:
        device = select_device(config.train.device, distributed.local_rank)
        required_bytes = _estimate_training_bytes(config, vocab_size)
        if device.type == "cuda":
            location, total_bytes = "the GPU", torch.cuda.get_device_properties(device).total_memory
        else:
            location, total_bytes = "this machine", get_host_memory_bytes()
            required_bytes *= distributed.local_world_size  # each local rank holds a replica
        if required_bytes > total_bytes:
            required, total = (
                tqdm.format_sizeof(min(size, 10**27), "B") for size in (required_bytes, total_bytes)
            )
            raise InputError(
                "the model does not fit in memory: its weights, gradients and optimizer state "
                f"require {required}, and {location} has {total}. {MODEL_SIZE_HINT}"
            )

    distributed.run_on_all_ranks(check_rank)


def _estimate_training_bytes(config: Config, vocab_size: int | None) -> int:
    """Return a lower bound, extrapolated from 1 and 2 layers so that any n_layer is fast."""
    if vocab_size is None:
        vocab_size = len(config.model.cutoffs) + 1
        config = config.replace_values({"model.cutoffs": list(range(1, vocab_size))})
    state_count: int = OPTIMIZERS[config.optimizer.kind].min_state_count
    copy_count = 1 + state_count + bool(config.train.average)

    def count_bytes(layer_count: int) -> int:
        model_config = config.model.model_copy(update={"n_layer": layer_count})
        model = build_meta_model(model_config, vocab_size, config.train.bptt)
        sparse = set(model.get_sparse_parameters().values())  # these have no dense gradient
        return sum(p.nbytes * (copy_count + (p not in sparse)) for p in model.parameters())

    try:
        one_layer_bytes, two_layer_bytes = count_bytes(1), count_bytes(2)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise InputError(f"the model is too large for any memory. {MODEL_SIZE_HINT}") from None
    return one_layer_bytes + (two_layer_bytes - one_layer_bytes) * (config.model.n_layer - 1)


# Fitted to the step times under "On a GPU" in docs/results.md.
_COMPILE_SECONDS = 40
_SAVED_SECONDS_PER_LAYER = 4e-4
_SAVED_SECONDS_PER_ACTIVATION = 2e-11
_MIN_MINUTES_TO_COMPILE = 5


def resolve_compile_setting(
    config: Config, device: torch.device, vocab_size: int, max_steps: int | None
) -> Config:
    """Replace `train.compile: auto` by whether compilation would save more time than it takes."""
    model, train = config.model, config.train
    if train.compile != "auto":
        return config
    softmax_width = model.sample_softmax or (model.cutoffs or [vocab_size])[0]
    width = softmax_width + model.copy_len + model.n_layer * (model.d_inner + 8 * model.d_model)
    activation_count = train.batch_size * train.bptt * width / train.devices
    saved_seconds = (max_steps or math.inf) * (
        model.n_layer * _SAVED_SECONDS_PER_LAYER + activation_count * _SAVED_SECONDS_PER_ACTIVATION
    )
    if train.varlen:  # only about half of the batches have the compiled shape
        saved_seconds /= 2
    has_time = (train.max_minutes or math.inf) >= _MIN_MINUTES_TO_COMPILE
    should_compile = device.type == "cuda" and has_time and saved_seconds > _COMPILE_SECONDS
    return config.model_copy(update={"train": train.model_copy(update={"compile": should_compile})})
