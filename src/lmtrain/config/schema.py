"""Declare every key, its default and its description, from which the reference is generated."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from lmtrain.config.registries import (
    MODEL_KINDS,
    OPTIMIZERS,
    POSITION_SCHEMES,
    SCHEDULES,
    TOKENIZERS,
    Registry,
)

LIMIT_KEYS = ("train.max_step", "train.epochs", "train.max_minutes")
_DEFAULT_LEARNING_RATES = {"sgd": 1.0, "adagrad": 0.01, "muon": 0.02}


def _parse_exponent(value: Any) -> Any:
    """Accept an integer in exponent notation, such as 2e5."""
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def _parse_loss_scale(value: Any) -> Any:
    if str(value).lower() == "dynamic":
        return "dynamic"
    with suppress(TypeError, ValueError):
        if 0 < float(value) < 1e38:  # the scale is stored in fp32
            return float(value)
    raise ValueError("must be dynamic, or a positive number such as 128")


def _parse_auto_or_type(value_type: Any, error_message: str, value: Any) -> Any:
    if str(value).lower() == "auto":
        return "auto"
    with suppress(ValidationError):
        return TypeAdapter(value_type).validate_python(value)
    raise ValueError(error_message)


def _parse_path(value: Any, info: ValidationInfo) -> str:
    """Accept the surrogate escapes of a non-UTF-8 file name, which pydantic's `str` rejects."""
    if not isinstance(value, str) or not value or "\0" in value:
        example = ", as in data.source=book.txt" if info.field_name == "source" else ""
        raise ValueError(f"must be a path{example}")
    return value


def _uses_raw_text_tokenizer(data: dict[str, Any]) -> bool:
    return data["tokenizer"] in ("words", "characters")


Integer = Annotated[int, BeforeValidator(_parse_exponent)]
PositiveInt = Annotated[Integer, Field(ge=1)]
NonNegativeInt = Annotated[Integer, Field(ge=0)]
HistoryLength = Annotated[Integer, Field(ge=0, le=10**9)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
DecayFactor = Annotated[float, Field(gt=0, le=1)]
PathName = Annotated[str, PlainValidator(_parse_path)]
CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_parse_min_freq = partial(_parse_auto_or_type, PositiveInt, "must be auto, or a positive integer")
_parse_compile = partial(_parse_auto_or_type, bool, "must be auto, true or false")


class RegistryChoice:
    """An annotation that restricts a key to the names in `registry`."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        return core_schema.literal_schema(list(self.registry))


class KeyCondition:
    """An annotation for a key that applies only when `key` has one of `values`."""

    def __init__(self, key: str, *values: str) -> None:
        self.key, self.values = key, values


_XL_ONLY = KeyCondition("model.kind", "transformer_xl")
_DEV_PERF_ONLY = KeyCondition("scheduler.kind", "dev_perf")


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class DataConfig(ConfigSection):
    source: PathName = "wikitext-2"
    """A named corpus, a text file, a directory of text files, or a directory of train, valid and
    test files."""
    tokenizer: Annotated[str, RegistryChoice(TOKENIZERS), CaseInsensitive] = "whitespace"
    """The tokenizer that splits text into tokens."""
    lowercase: Annotated[
        bool, KeyCondition("data.tokenizer", "whitespace", "words", "characters")
    ] = False
    """Convert the text to lowercase. `basic_english` always does."""
    normalize: bool = Field(default_factory=_uses_raw_text_tokenizer)
    """Compose accents, replace curly apostrophes within words, and remove invisible characters.
    Default: true with `words` and `characters`."""
    eos: bool = True
    """Append `<eos>` to each line or paragraph."""
    lines: Annotated[Literal["auto", "paragraphs", "sentences", "verbatim"], CaseInsensitive] = (
        Field(default_factory=lambda data: "auto" if _uses_raw_text_tokenizer(data) else "verbatim")
    )
    """The unit that `<eos>` terminates: each paragraph, each nonblank line, or every line. `auto`
    selects one of the first two for each file. Default: `auto` with `words` and `characters`,
    otherwise `verbatim`."""
    min_freq: Annotated[Literal["auto"] | int, BeforeValidator(_parse_min_freq)] = "auto"
    """Words with fewer occurrences in the training split become `<unk>`. `auto` is 2, or 1 if the
    text already has `<unk>` for its rare words."""
    max_vocab: Annotated[Integer, Field(ge=3)] | None = None
    """Maximum vocabulary size, including `<unk>` and `<eos>`. The most frequent words are kept.
    Fine-tuning keeps every pretrained word, and adds new ones up to this size."""
    encoding: str = "utf-8"
    """The encoding of files that have no byte-order mark."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "text".encode(name)
        except LookupError:
            raise ValueError("must be a text encoding, such as utf-8, latin-1 or cp1252") from None
        return name


class ModelConfig(ConfigSection):
    kind: Annotated[str, RegistryChoice(MODEL_KINDS), CaseInsensitive] = "transformer_xl"
    """The architecture: Transformer-XL, or the causal Transformer of `nn.TransformerEncoder`."""
    attention: Annotated[str, RegistryChoice(POSITION_SCHEMES), CaseInsensitive, _XL_ONLY] = (
        "relative"
    )
    """The position encoding scheme."""
    n_layer: PositiveInt = 4
    """Number of layers."""
    n_head: PositiveInt = 4
    """Number of attention heads per layer."""
    d_model: PositiveInt = 256
    """Dimension of the hidden states."""
    d_head: Annotated[PositiveInt, _XL_ONLY] = Field(
        default_factory=lambda model: max(1, model["d_model"] // model["n_head"])
    )
    """Dimension of each attention head. Default: `d_model / n_head`, rounded down."""
    d_inner: PositiveInt = 1024
    """Inner dimension of the feed-forward blocks."""
    dropout: Fraction = 0.1
    """Dropout rate. In `transformer` it also applies to the attention weights."""
    dropatt: Annotated[Fraction, _XL_ONLY] = 0.0
    """Dropout rate of the attention weights."""
    edge_dropout: Fraction = 0.0
    """Additional dropout rate of the input embeddings and of the softmax's input states."""
    word_dropout: Fraction = 0.0
    """Fraction of the vocabulary whose input embeddings are dropped in each step."""
    segment_dropout: bool = False
    """Use one `dropout` or `edge_dropout` mask for all positions of a column's segment."""
    pre_lnorm: bool = False
    """Apply LayerNorm to each block's input instead of its output."""
    final_norm: bool = False
    """Apply LayerNorm to the last layer's output."""
    copy_len: HistoryLength = 0
    """Number of preceding tokens that a learned copy head can copy from. 0: no copy head."""
    copy_exclude: Annotated[Integer, Field(ge=0, le=16)] = 2
    """Number of latest words that the copy head cannot predict, which keeps generation from
    looping on them."""
    context_dropout: Fraction = 0.05
    """Probability that a column's memory and copy history are emptied before a training step,
    which calibrates the copy head on short contexts."""
    softmax_loss_weight: NonNegativeFloat = 0.5
    """Weight of an auxiliary training loss of the softmax alone, so that it also learns the words
    that can be copied. The logged loss excludes it."""
    mem_len: Annotated[NonNegativeInt, _XL_ONLY] = 128
    """Number of preceding positions in each layer's memory."""
    ext_len: Annotated[NonNegativeInt, _XL_ONLY] = 0
    """Number of preceding tokens that are prepended to each segment, as context with no loss."""
    same_length: Annotated[bool, _XL_ONLY] = False
    """Make every position attend to `mem_len` positions, including itself."""
    clamp_len: Annotated[Integer, Field(ge=-1), _XL_ONLY] = -1
    """Clamp distances, and the positions of `absolute`, to this maximum. -1 or 0: no clamping."""
    d_embed: PositiveInt = Field(default_factory=lambda model: model["d_model"])
    """Dimension of the embeddings. Default: `d_model`."""
    embed_scale: PositiveFloat | None = None
    """Scale factor of the input embeddings. Unset: the square root of `d_model`."""
    cutoffs: list[PositiveInt] = Field(default=[])
    """Frequency ranks at the boundaries of the adaptive clusters. `[]`: a full softmax."""
    div_val: PositiveInt = 1
    """Divisor of the embedding dimension from each cluster to the next."""
    tied: bool = True
    """Tie the input and output embeddings."""
    tie_projs: list[bool] = Field(
        default_factory=lambda model: [False] + [model["tied"]] * len(model["cutoffs"])
    )
    """For each cluster, whether its input and output projections are tied, if it has any.
    Default: all but the first, if `tied`."""
    sample_softmax: NonNegativeInt = 0
    """Approximate number of negative samples for sampled softmax in training. 0: no sampling."""
    init: Annotated[Literal["normal", "uniform"], CaseInsensitive] = "normal"
    """Distribution of the initial weights. The layers of `transformer` keep torch's default
    initialization."""
    init_std: PositiveFloat = 0.02
    """Standard deviation of normal weights, and of Transformer-XL's LayerNorm gains around 1."""
    init_range: Annotated[PositiveFloat, KeyCondition("model.init", "uniform")] = 0.1
    """Maximum absolute value of uniform weights."""
    proj_init_std: PositiveFloat = 0.01
    """Standard deviation of the clusters' initial projections."""
    unigram_init: bool = False
    """Initialize the output biases from the word frequencies of the training split."""

    @property
    def projected(self) -> bool:
        return self.div_val > 1 or self.d_embed != self.d_model

    @model_validator(mode="after")
    def _validate_dimensions(self) -> Self:
        if self.kind == "transformer" and self.d_model % self.n_head:
            raise ValueError(
                f"model.d_model must be a multiple of model.n_head ({self.n_head}) when "
                f"model.kind=transformer, got {self.d_model}"
            )
        if self.attention == "rotary" and self.d_head % 2:
            raise ValueError(
                f"model.d_head must be even when model.attention=rotary, got {self.d_head}"
            )
        if any(low >= high for low, high in pairwise(self.cutoffs)):
            raise ValueError(f"model.cutoffs must be strictly increasing, got {self.cutoffs}")
        if self.d_embed < self.div_val ** len(self.cutoffs):
            raise ValueError(
                f"model.div_val={self.div_val} reduces the last cluster's embedding dimension to "
                f"0. Decrease it, or increase model.d_embed (currently {self.d_embed})"
            )
        if len(self.tie_projs) != len(self.cutoffs) + 1:
            raise ValueError(
                f"model.tie_projs must have {len(self.cutoffs) + 1} entries, one more than "
                f"model.cutoffs, got {len(self.tie_projs)}"
            )
        return self


class OptimizerConfig(ConfigSection):
    kind: Annotated[str, RegistryChoice(OPTIMIZERS), CaseInsensitive] = "adam"
    """The optimizer. `muon` updates the layers' matrices, and uses AdamW for other parameters."""
    lr: PositiveFloat = Field(
        default_factory=lambda optimizer: _DEFAULT_LEARNING_RATES.get(optimizer["kind"], 2.5e-4)
    )
    """The base learning rate, which the schedule scales. Default: 2.5e-4 with `adam` and `adamw`,
    1 with `sgd`, 0.01 with `adagrad`, and 0.02 with `muon`."""
    momentum: Annotated[Fraction, KeyCondition("optimizer.kind", "sgd", "muon")] = Field(
        default_factory=lambda optimizer: 0.9 if optimizer["kind"] == "muon" else 0.0
    )
    """Momentum factor. Default: 0 with `sgd`, and 0.9 with `muon`."""
    weight_decay: Annotated[NonNegativeFloat, KeyCondition("optimizer.kind", "adamw", "muon")] = 0.1
    """Decoupled weight decay of the matrices and embeddings, multiplied by their learning rate."""
    adamw_factor: Annotated[PositiveFloat, KeyCondition("optimizer.kind", "muon")] = 0.5
    """AdamW's learning rate, as a multiple of Muon's."""


class SchedulerConfig(ConfigSection):
    kind: Annotated[str, RegistryChoice(SCHEDULES), CaseInsensitive] = "cosine"
    """The learning rate schedule."""
    warmup_step: NonNegativeInt = 0
    """Number of steps over which the learning rate increases from 0."""
    eta_min: Annotated[NonNegativeFloat, KeyCondition("scheduler.kind", "cosine")] = 0.0
    """The learning rate at the end of the run."""
    decay_share: Annotated[DecayFactor, KeyCondition("scheduler.kind", "linear")] = 0.8
    """The final fraction of the run, over which the learning rate decays to 0."""
    decay_rate: Annotated[DecayFactor, _DEV_PERF_ONLY] = 0.5
    """Factor applied to the learning rate when the validation loss plateaus."""
    patience: Annotated[NonNegativeInt, _DEV_PERF_ONLY] = 0
    """Number of validations without improvement that are allowed before a decay."""
    lr_min: Annotated[NonNegativeFloat, _DEV_PERF_ONLY] = 0.0
    """Lower bound of the decayed learning rate."""
    gamma: Annotated[DecayFactor, KeyCondition("scheduler.kind", "step")] = 0.95
    """Factor applied to the learning rate after each epoch."""


class TrainConfig(ConfigSection):
    batch_size: PositiveInt = 16
    """Number of parallel columns that the training split is divided into. This is the global
    batch of one step, across all devices and chunks."""
    batch_chunk: PositiveInt = 1
    """Accumulate gradients over this many chunks of each device's columns, to save memory."""
    bptt: PositiveInt = 128
    """Segment length: the number of tokens per column in one step."""
    varlen: bool = False
    """Sample each step's segment length at random, near `bptt` and at most `bptt`."""
    max_step: PositiveInt | None = None
    """Maximum number of steps. The run ends at the first limit that it reaches."""
    epochs: PositiveInt | None = None
    """Maximum number of passes over the training split."""
    max_minutes: PositiveFloat | None = None
    """Time budget in minutes for the whole command, including its start and the final test."""
    early_stop: PositiveInt | None = None
    """Stop early after this many consecutive validations without improvement."""
    init_from: PathName | None = None
    """A checkpoint or run directory to fine-tune. Its architecture is kept, and the new text's
    words are added to its vocabulary."""
    clip: NonNegativeFloat = 0.25
    """Maximum gradient norm. 0: no clipping."""
    average: Fraction = 0.0
    """Validate and save a moving average of the weights, over about this fraction of the steps
    taken. 0: no averaging."""
    log_interval: PositiveInt = 200
    """Number of steps between log lines."""
    eval_interval: PositiveInt | None = None
    """Number of steps between validations. Unset: validate at the end of each epoch."""
    checkpoint_minutes: PositiveFloat = 5.0
    """Minutes between checkpoints, in addition to the checkpoint at each validation."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to `tensorboard` in the run directory."""
    prompt: str | None = None
    """After training, the command prints a completion of this text and suggests next commands."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], CaseInsensitive] = "auto"
    """The device type. `auto` is CUDA if a GPU is available, and otherwise the CPU."""
    devices: PositiveInt = 1
    """Number of worker processes, each with its own GPU or a subset of the CPU cores."""
    gpu0_bsz: NonNegativeInt | None = None
    """Number of batch columns on the first device, which may be 0. Unset: an equal split."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], CaseInsensitive] = "auto"
    """The dtype of matrix products in training. `auto` selects one that is fast on the device."""
    loss_scale: Annotated[Literal["dynamic"] | float, BeforeValidator(_parse_loss_scale)] = (
        "dynamic"
    )
    """Scale factor of the loss, which prevents gradient underflow: `dynamic`, or a number."""
    compile: Annotated[Literal["auto"] | bool, BeforeValidator(_parse_compile)] = "auto"
    """Compile the training step with `torch.compile`: `true`, `false`, or `auto`, which compiles
    on a GPU if that is estimated to shorten the run. A run saves the resolved value."""
    cuda_graph: bool = True
    """On one GPU, replay the whole training step as a CUDA graph."""


class EvalConfig(ConfigSection):
    batch_size: PositiveInt = 10
    """Maximum number of columns that are evaluated in parallel. Without `max_steps`, it affects
    only time and memory."""
    bptt: PositiveInt | None = None
    """Segment length. Unset: `train.bptt`."""
    mem_len: Annotated[NonNegativeInt | None, _XL_ONLY] = None
    """Memory length. Unset: `model.mem_len`."""
    ext_len: Annotated[NonNegativeInt | None, _XL_ONLY] = None
    """Extended context length. Unset: `model.ext_len`."""
    same_length: Annotated[bool | None, _XL_ONLY] = None
    """Use the same attention length at every position. Unset: `model.same_length`."""
    clamp_len: Annotated[Annotated[Integer, Field(ge=-1)] | None, _XL_ONLY] = None
    """Maximum distance or position. Unset: `model.clamp_len`."""
    stride: PositiveInt | None = None
    """Advance a sliding window of `bptt` tokens by this many, and score only the new tokens."""
    cache_size: HistoryLength = 0
    """Number of preceding tokens in the neural cache. 0: no cache."""
    cache_sharpness: Annotated[float, Field(gt=0, le=1000)] | None = None
    """Scale of the similarity between the current and the cached states. Unset: the tuned value."""
    cache_weight: Fraction | None = None
    """Interpolation weight of the cache in each prediction. Unset: the tuned value."""
    max_steps: PositiveInt | None = None
    """Score only the start of the text, as many tokens as this many batches hold, and mark the
    result `partial`."""


@dataclass(frozen=True)
class ContextConfig:
    """The lengths of a model's context, which may differ between training and evaluation."""

    bptt: int
    mem_len: int = 0
    same_length: bool = False
    clamp_len: int = -1
    ext_len: int = 0

    @property
    def max_key_count(self) -> int:
        """Return the maximum number of positions that one layer attends to."""
        return self.mem_len + self.ext_len + self.bptt


class Config(ConfigSection):
    seed: Annotated[NonNegativeInt, Field(lt=2**63)] = 1111
    """Random seed of the initial weights, dropout, sampling and `train.varlen`."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def train_context(self) -> ContextConfig:
        model, bptt = self.model, self.train.bptt
        if model.kind == "transformer":
            return ContextConfig(bptt)
        return ContextConfig(bptt, model.mem_len, model.same_length, model.clamp_len, model.ext_len)

    @property
    def eval_context(self) -> ContextConfig:
        train_values = vars(self.train_context)
        eval_values = self.eval.model_dump(include=set(train_values), exclude_none=True)
        return ContextConfig(**train_values | eval_values)

    def __getitem__(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        return getattr(getattr(self, section) if section else self, name)

    def is_key_applicable(self, key: str) -> bool:
        condition = KEY_CONDITIONS.get(key)
        return condition is None or self[condition.key] in condition.values

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the value of every applicable key, by dotted name."""
        return {key: self[key] for key in FIELDS if self.is_key_applicable(key)}

    def replace_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with `values`, by `section.name`, without validating or deriving any."""
        config = self
        for key, value in values.items():
            section, name = key.split(".")
            updated_section = getattr(config, section).model_copy(update={name: value})
            config = config.model_copy(update={section: updated_section})
        return config


def _collect_dotted_fields(section: type[ConfigSection], prefix: str = "") -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, ConfigSection):
            fields |= _collect_dotted_fields(type(field.default), f"{name}.")
        else:
            fields[prefix + name] = field
    return fields


FIELDS = _collect_dotted_fields(Config)
SECTIONS = Config.model_fields.keys() - FIELDS.keys()
KEY_CONDITIONS = {
    key: annotation
    for key, field in FIELDS.items()
    for annotation in field.metadata
    if isinstance(annotation, KeyCondition)
}


def split_range_evenly(indices: range, part_count: int) -> list[range]:
    """Split `indices` into consecutive ranges, longest first, that differ in length by 0 or 1."""
    size, remainder = divmod(len(indices), part_count)
    boundaries = (index * size + min(index, remainder) for index in range(part_count + 1))
    return [indices[start:stop] for start, stop in pairwise(boundaries)]


def compute_rank_columns(
    column_count: int, world_size: int, rank_zero_count: int | None = None
) -> list[range]:
    """Return each rank's batch columns. Rank 0 gets `rank_zero_count` of them, if that is set."""
    if rank_zero_count is None:
        return split_range_evenly(range(column_count), world_size)
    other_columns = split_range_evenly(range(rank_zero_count, column_count), world_size - 1)
    return [range(rank_zero_count), *other_columns]
