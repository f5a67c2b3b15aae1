"""Test training on a user's text with text.yaml, through the command line."""

import json
import os
import re
import shutil
import sys
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import pytest
from helpers import assert_runs_identical, read_metrics, send_sigint, write_wrapped_text

import lmtrain
from lmtrain.config.resolution import ConfigRequest, load_run_config
from lmtrain.config.validation import validate_training_config
from lmtrain.errors import InputError, Interrupted
from lmtrain.runs.checkpoint import Checkpoint

SMALL_MODEL_OVERRIDES = "model.d_model=16 model.d_inner=16 model.n_layer=1 train.device=cpu"
TRAIN_COMMAND = f"train --config text.yaml data.source=book.txt {SMALL_MODEL_OVERRIDES}"
SHORT_RUN_COMMAND = f"{TRAIN_COMMAND} train.max_step=6 --work-dir"
pytestmark = pytest.mark.usefixtures("plotting_disabled")


@pytest.fixture(autouse=True)
def book_text():
    return write_wrapped_text("book.txt")


def resolve_auto_config(token_count, vocab_size, *overrides):
    request = ConfigRequest.load("text.yaml", ["data.source=book.txt", *overrides])
    auto_values = request.compute_auto_values(token_count, vocab_size)
    return validate_training_config(request.fill_auto_values(auto_values).config)


def test_train_with_defaults_reports_preprocessing_and_metrics(run_cli):
    output = run_cli(f"{TRAIN_COMMAND} --work-dir run")
    log = Path("run/train.log").read_text()
    for expected in (
        "Auto values for",
        "by paragraph",
        "Held out the valid",
        "Held out the test",
        "8-grams that also occur",
    ):
        assert expected in output.err
        assert expected in log
    lines = (output.err + output.out).splitlines()
    assert all("% unknown" in line for line in lines if "ppl" in line or "perplexity" in line)
    assert all(0 < record["unknown_rate"] < 0.3 for record in read_metrics("run"))
    statistics = json.loads(run_cli("prepare --config text.yaml data.source=book.txt --json").out)
    (test_record,) = read_metrics("run", "test")
    assert test_record["tokens"] == statistics["tokens"]["test"]
    assert test_record["perplexity"] < statistics["vocab_size"] / 4
    assert json.loads(run_cli("eval --ckpt run --json").out)["loss"] == test_record["loss"]


def test_auto_configured_run_is_identical_after_rerun_resume_and_source_move(
    run_cli, after_step_callbacks
):
    run_cli(f"{SHORT_RUN_COMMAND} reference")
    assert load_run_config(Path("reference/config.yaml")).train.batch_size == 8
    run_cli("train --config reference/config.yaml --work-dir rerun")
    assert_runs_identical("rerun", "reference")
    after_step_callbacks.update({2: send_sigint, 4: send_sigint})
    run_cli(f"{SHORT_RUN_COMMAND} run", expected_status=130)
    assert "Resuming after step 2" in run_cli(f"{SHORT_RUN_COMMAND} run", expected_status=130).err
    Path("moved.txt").write_bytes(Path("book.txt").read_text("utf-8").encode("utf-16"))
    Path("book.txt").unlink()
    shutil.rmtree("cache")
    run_cli("resume --restart-dir run data.source=moved.txt")
    assert_runs_identical("run", "reference")


def test_resume_refits_auto_overrides_to_corpus(run_cli, after_step_callbacks):
    after_step_callbacks[1] = send_sigint
    run_cli(
        f"{TRAIN_COMMAND} model.dropout=auto model.word_dropout=auto --work-dir reference",
        expected_status=130,
    )
    keys = ("train.max_step", "train.eval_interval", "model.dropout", "model.word_dropout")
    run_cli(f"{SHORT_RUN_COMMAND} run model.word_dropout=0")
    after_step_callbacks[7] = send_sigint
    with pytest.raises(Interrupted, match="at step 7"):
        lmtrain.resume("run", [f"{key}=auto" for key in keys])
    assert Path("run/config.yaml").read_text() == Path("reference/config.yaml").read_text()
    with pytest.raises(InputError, match=r"resume cannot change train\.batch_size"):
        lmtrain.resume("run", ["train.batch_size=auto"])


def test_overlap_check_covers_each_text_after_two_vocabulary_extensions(run_cli, book_text):
    """Each extension adds words of the earlier texts, which their sketches hashed as <unk>."""
    texts = [book_text, *(write_wrapped_text(f"book{seed}.txt", seed=seed) for seed in (1, 2))]
    command = f"train --config text.yaml {SMALL_MODEL_OVERRIDES} train.max_step=1 --work-dir"
    run_cli(f"{command} run0 data.source=book.txt data.max_vocab=600")
    for index in (1, 2):
        overrides = f"data.source=book{index}.txt train.init_from=run{index - 1} data.min_freq=1"
        assert "cannot check" not in run_cli(f"{command} run{index} {overrides}").err
    sizes = [len(Checkpoint.load(Path(f"run{index}")).vocabulary) for index in range(3)]
    assert sizes[0] < sizes[1] < sizes[2]
    shutil.rmtree("cache")
    for text in texts:
        Path("seen.txt").write_text(text, encoding="utf-8")
        warning = run_cli("eval --ckpt run2 --text seen.txt").err
        assert int(re.search(r"trained on about (\d+)%", warning)[1]) > 80
    write_wrapped_text("unseen.txt", seed=3)
    assert "Warning" not in run_cli("eval --ckpt run2 data.source=unseen.txt").err
    # The pretrained run's held-out splits are recognized, though the new words change their ids.
    Path("run0/sketch.bin").unlink()
    output = run_cli(f"{command} same data.source=book.txt train.init_from=run0")
    assert "cannot check" not in output.err


def test_auto_batch_size_with_two_devices_covers_every_chunk(run_cli):
    run_cli(f"{SHORT_RUN_COMMAND} run train.devices=2 train.batch_chunk=5")
    assert load_run_config(Path("run/config.yaml")).train.batch_size == 10


def test_train_twice_on_working_directory_reads_same_text(run_cli):
    command = f"train --config text.yaml data.source=. {SMALL_MODEL_OVERRIDES} train.max_step=2"
    assert run_cli(command).out == run_cli(command).out


def test_train_with_run_directory_as_source_excludes_run_files(run_cli):
    write_wrapped_text("books/book.txt")
    command = f"train --config text.yaml data.source=books {SMALL_MODEL_OVERRIDES} train.epochs=1"
    output = run_cli(f"{command} --work-dir books")
    assert run_cli("eval --ckpt books").out == output.out


@pytest.mark.parametrize("sketch_size", [1 << 14, 1000])
def test_overlap_with_training_text_rejects_derived_split_and_warns_on_user_files(
    run_cli, book_text, monkeypatch, sketch_size
):
    monkeypatch.setattr("lmtrain.data.statistics._SKETCH_SIZE", sketch_size)
    monkeypatch.setattr("lmtrain.data.statistics._HASH_CHUNK_TOKENS", 40)
    run_cli(f"{SHORT_RUN_COMMAND} run")
    run_cli(f"{SHORT_RUN_COMMAND} same train.init_from=run")
    write_wrapped_text("book.txt", seed=1)
    run_cli(f"{SHORT_RUN_COMMAND} tuned train.init_from=run")
    Path("book.txt").write_text(book_text[2500:], encoding="utf-8")  # moves the split boundaries
    for command in (
        "eval --ckpt run data.lines=sentences",
        "eval --ckpt tuned",
        f"{SHORT_RUN_COMMAND} rerun train.init_from=run",
    ):
        assert "was trained on about" in run_cli(command, expected_status=2).err
    assert "Warning: " in run_cli("eval --ckpt run --text book.txt").err
    Path("explicit").mkdir()
    for split in ("train", "valid", "test"):
        Path(f"explicit/{split}.txt").write_text(book_text[:9000], encoding="utf-8")
    command = SHORT_RUN_COMMAND.replace("book.txt", "explicit")
    run_cli(f"{command} warned train.init_from=run")
    assert "was trained on about" in Path("warned/train.log").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="requires arbitrary bytes in file names")
def test_non_utf_8_source_path_supports_resume_and_eval(run_cli):
    name = Path("book.txt").rename(os.fsdecode(b"caf\xe9.txt"))
    with Path(os.devnull).open("w", errors="backslashreplace") as devnull, redirect_stderr(devnull):
        run_cli(
            f"train --config text.yaml data.source={name} {SMALL_MODEL_OVERRIDES} train.max_step=2"
        )
        run_cli("resume --restart-dir runs/text train.max_step=3")
        run_cli("eval --ckpt runs/text")
    expected_path = os.fsencode(Path.cwd()) + b"/caf\xe9.txt"
    assert os.fsencode(load_run_config(Path("runs/text/config.yaml")).data.source) == expected_path
    for checkpoint_name in ("last.pt", "best.pt"):
        checkpoint = Checkpoint.load(Path("runs/text", checkpoint_name))
        assert os.fsencode(checkpoint.config.data.source) == expected_path


@pytest.mark.parametrize("token_count", [100, 20_000, 150_000, 2_000_000, 100_000_000, 10**9])
@pytest.mark.parametrize("vocab_size", [3, 2001, 30_000, 800_000])
def test_auto_values_are_valid_for_any_corpus_size(token_count, vocab_size):
    config = resolve_auto_config(token_count, vocab_size)
    train = config.train
    assert all(cutoff < vocab_size for cutoff in config.model.cutoffs)
    assert bool(config.model.cutoffs) == (vocab_size > 3)
    assert train.max_step * train.batch_size * train.bptt >= token_count
    assert train.max_step > config.scheduler.warmup_step
    assert train.max_step // train.eval_interval >= 8


def test_auto_values_for_larger_corpus_increase_batch_size_and_reduce_epochs_and_dropout():
    small, large = resolve_auto_config(20_000, 1500), resolve_auto_config(100_000_000, 300_000)
    assert small.train.batch_size < large.train.batch_size
    assert (small.model.edge_dropout, large.model.edge_dropout) == (0.6, 0)
    model = resolve_auto_config(20_000, 1500, "model.dropout=auto", "model.word_dropout=auto").model
    assert (model.dropout, model.word_dropout) == (0.33, 0.2)
    trained_token_counts = [
        config.train.max_step * config.train.batch_size * 64 for config in (small, large)
    ]
    assert trained_token_counts[0] / 20_000 > 10 > 1.1 > trained_token_counts[1] / 100_000_000


def test_auto_values_adapt_to_user_overrides():
    resolve_config = partial(resolve_auto_config, 10**6, 30_000)
    assert resolve_config("train.batch_size=1").train.max_step > 4 * resolve_config().train.max_step
    with_epoch_limit = resolve_config("train.epochs=1", "train.batch_size=10").train
    assert (with_epoch_limit.max_step, with_epoch_limit.eval_interval) == (None, 105)
    assert resolve_config("train.max_minutes=1").train.max_step is None
    assert resolve_config("model.cutoffs=AUTO", "model.div_val=64").model.cutoffs == [500]


@pytest.mark.parametrize("overrides", ["", "model.cutoffs=auto data.lines=sentences"])
def test_fine_tune_on_new_text_keeps_base_cutoffs(run_cli, overrides):
    run_cli(f"{SHORT_RUN_COMMAND} base model.cutoffs=[50]")
    write_wrapped_text("book.txt", seed=1)
    for _ in range(2):
        run_cli(f"{SHORT_RUN_COMMAND} run train.init_from=base {overrides}")
    assert load_run_config(Path("run/config.yaml")).model.cutoffs == [50]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.max_vocab=5", "increase data.max_vocab (currently 5)"),
        # The unknown rate would be under 50% if periods counted as words.
        ("data.max_vocab=45", "increase data.max_vocab (currently 45)"),
        ("model.cutoffs=[5,9000000000]", "must be below the vocabulary size"),
        ("data.min_freq=500", "decrease data.min_freq (currently 500)"),
        ("data.min_freq=0", "data.min_freq is '0': must be auto, or"),
        ("model.cutoffs=[10,100000]", "got [10, 100000]"),
        ("model.cutoffs=[100,10]", "model.cutoffs must be strictly increasing"),
        ("model.tie_projs=[true]", "model.cutoffs as a list"),
        ("train.batch_size=1e6", "train.batch_size must be at most the number of training tokens"),
        ("data.eos=false data.lines=paragraphs", "data.lines applies only with data.eos"),
    ],
)
def test_train_with_invalid_override_fails_before_creating_run_directory(
    run_cli, overrides, message
):
    (line,) = run_cli(f"{SHORT_RUN_COMMAND} run {overrides}", expected_status=2).err.splitlines()
    assert message in line
    assert not Path("run").exists()


def test_train_without_source_suggests_data_source(run_cli):
    assert "data.source=book.txt" in run_cli("train --config text.yaml", expected_status=2).err


@pytest.mark.parametrize("command", ["train train.max_step=1", "prepare"])
def test_unknown_rate_check_on_text_without_spaces_excludes_eos(run_cli, book_text, command):
    Path("book.txt").write_text(book_text.replace(" ", ""), encoding="utf-8")
    stderr = run_cli(f"{command} --config wt2.yaml data.source=book.txt", expected_status=2).err
    assert "data.tokenizer=words" in stderr


def test_eval_on_mostly_unknown_text_fails(run_cli, book_text):
    run_cli(f"{SHORT_RUN_COMMAND} run")
    Path("other.txt").write_text(book_text.upper(), encoding="utf-8")
    assert "outside the vocabulary" in run_cli("eval --ckpt run data.source=other.txt", 2).err
    write_wrapped_text("other.txt", seed=1)
    assert "Held out the test split" in run_cli("eval --ckpt run data.source=other.txt").err


@pytest.mark.parametrize(
    "override",
    ["model.d_model=1e6", "model.n_layer=1e12", "model.d_inner=1e17", "model.d_model=1e15"],
)
def test_train_with_oversized_model_fails_before_reading_text(run_cli, override):
    stderr = run_cli(
        f"train --config text.yaml data.source=book.txt {override}", expected_status=2
    ).err
    assert "memory" in stderr
    assert "model.d_model" in stderr
    assert not Path("cache").exists()


def test_memory_check_includes_vocabulary_size(run_cli, monkeypatch):
    monkeypatch.setattr("lmtrain.training.setup.get_host_memory_bytes", lambda: 100_000)
    assert "this machine has 100kB" in run_cli(f"{SHORT_RUN_COMMAND} run", expected_status=2).err
    run_cli(f"{SHORT_RUN_COMMAND} run data.max_vocab=200")
    assert len(Checkpoint.load(Path("run")).vocabulary) == 200


def test_fine_tune_resolves_auto_dropout_independently_of_base(run_cli):
    run_cli(f"{SHORT_RUN_COMMAND} base model.edge_dropout=0")
    run_cli(f"{SHORT_RUN_COMMAND} run train.init_from=base model.segment_dropout=true")
    model_config = load_run_config(Path("run/config.yaml")).model
    assert (model_config.segment_dropout, model_config.edge_dropout > 0) == (True, True)
