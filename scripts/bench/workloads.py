"""The predefined workloads, and the job that combines one with the command-line options."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.corpora import WIKITEXT_103_TOKEN_COUNT, ZipfCorpus
from lmtrain.config.resolution import load_config
from lmtrain.errors import InputError

PEER_MODES = ("eager", "compiled", "reduce-overhead")
SENTENCES_PER_STEP = 100  # in the score task
WORDS_PER_STEP = 10  # in the generate task
# lmtrain's training step takes 0.7 to 20 ms on CUDA, so a stable timing needs more steps there.
CUDA_STEP_FACTOR = 10
_STEPS_PER_WARMUP_STEP = 5


class Workload(NamedTuple):
    task: str
    config_name: str
    overrides: str = ""
    step_count: int = 100
    synthetic_corpus: ZipfCorpus | None = None
    peer_kind: str | None = None
    """A key of `PEER_MODELS`. None selects the config's `model.kind`."""


_ZIPF_CORPUS = ZipfCorpus(10_000_000)
WORKLOADS = {
    "tutorial": Workload("train", "wt2-tutorial.yaml"),
    "xl-small": Workload("train", "wt2-xl.yaml"),
    "xl-base": Workload("train", "wt103-base.yaml", "train.batch_size=4", 10, _ZIPF_CORPUS),
    "wt103-base": Workload("train", "wt103-base.yaml", synthetic_corpus=_ZIPF_CORPUS),
    "wt2-classic": Workload("train", "wt2-classic.yaml", step_count=200),
    "wt2": Workload("train", "wt2.yaml"),
    "wt2-gpu": Workload("train", "wt2-gpu.yaml", peer_kind="gpt"),
    "xl-eval": Workload("evaluate", "wt2-xl.yaml", "eval.bptt=64 eval.mem_len=640", 300),
    "tutorial-eval": Workload("evaluate", "wt2-tutorial.yaml"),
    "score": Workload("score", "wt2-xl.yaml", step_count=30),
    "generate": Workload("generate", "wt2-xl.yaml"),
    "prepare": Workload("prepare", "wt2.yaml"),
    "prepare-large": Workload(
        "prepare", "wt2.yaml", synthetic_corpus=ZipfCorpus(WIKITEXT_103_TOKEN_COUNT)
    ),
    "prepare-line": Workload(
        "prepare", "wt2.yaml", synthetic_corpus=ZipfCorpus(21_000_000, line_terminator=" ")
    ),
    "start": Workload("start", "wt2-xl.yaml"),
}
DEFAULT_WORKLOADS = [
    "tutorial",
    "xl-small",
    "xl-base",
    "xl-eval",
    "score",
    "generate",
    "prepare",
    "start",
]


@dataclass(frozen=True)
class Job:
    """A workload with the command-line options applied."""

    label: str
    task: str
    config_name: str
    overrides: list[str]
    step_count: int
    cuda_step_factor: int
    """Multiplies `step_count` when lmtrain trains on CUDA."""
    synthetic_corpus: ZipfCorpus | None
    peer_kind: str | None
    directory: Path
    lock_path: Path | None

    @property
    def warmup_step_count(self):
        return self.step_count // _STEPS_PER_WARMUP_STEP

    @property
    def runs_model(self):
        return self.task not in ("prepare", "start")

    def differs_from_peer(self):
        """Return whether the config changes the computation in a way that the peer ignores."""
        config = self.load_config()
        if self.task == "prepare":
            return config.data.tokenizer != "whitespace"
        model = config.model
        unsupported = [self.peer_kind, model.attention != "relative", model.ext_len]
        unsupported += [config.eval.stride, model.copy_len, model.final_norm, model.embed_scale]
        if model.kind == "transformer":
            unsupported += [model.cutoffs, model.projected]
        if self.task == "train":
            unsupported += [model.sample_softmax, config.train.varlen, config.train.devices > 1]
            unsupported += [model.edge_dropout, model.word_dropout, model.segment_dropout]
            unsupported += [config.optimizer.kind == "muon", config.train.average]
        return any(unsupported)

    def load_config(self):
        return load_config(self.config_name, self.overrides)

    def load_corpus(self):
        from lmtrain.data.corpus import load_corpus

        return load_corpus(self.load_config().data)

    def select_device(self):
        from lmtrain.utils.runtime import select_device

        return select_device(self.load_config().train.device)

    def select_precision(self):
        """Return the precision that lmtrain uses for this task. The peers use it too."""
        from lmtrain.optim.precision import select_precision

        if self.task != "train":
            return "fp32"
        return select_precision(self.select_device(), self.load_config())


def merge_overrides(*overrides):
    """Keep only the last override of each key, since lmtrain rejects duplicate keys."""
    return list({override.partition("=")[0]: override for override in overrides}.values())


def build_job(arguments, directory, config_name=None, step_count=None, lock_path=None):
    """Build and validate a job from `arguments`: a workload name followed by overrides."""
    name, *user_overrides = arguments
    if name not in WORKLOADS:
        raise InputError(f"workload must be one of {', '.join(WORKLOADS)}, got {name}")
    workload = WORKLOADS[name]
    overrides = [] if config_name else workload.overrides.split()
    has_source = any(override.startswith("data.source=") for override in user_overrides)
    synthetic_corpus = None if config_name or has_source else workload.synthetic_corpus
    if synthetic_corpus:
        overrides.append(f"data.source={synthetic_corpus.get_path(directory.resolve())}")
    warmup_step_count = max((step_count or workload.step_count) // _STEPS_PER_WARMUP_STEP, 1)
    job = Job(
        label=" ".join(arguments),
        task=workload.task,
        config_name=config_name or workload.config_name,
        overrides=merge_overrides(*overrides, *user_overrides),
        step_count=warmup_step_count * _STEPS_PER_WARMUP_STEP,
        cuda_step_factor=1 if step_count else CUDA_STEP_FACTOR,
        synthetic_corpus=synthetic_corpus,
        peer_kind=workload.peer_kind,
        directory=directory,
        lock_path=lock_path,
    )
    device_count = job.load_config().train.devices  # also validates the overrides
    if lock_path and device_count > 1:
        raise InputError(f"--lock requires train.devices=1, got {device_count}")
    return job
