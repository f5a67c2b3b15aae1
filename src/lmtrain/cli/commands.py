"""Implement the subcommands. Slow imports are local, to keep --help and config errors fast."""

import argparse
import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import lmtrain
from lmtrain.cli.formatting import (
    LINE_COLUMNS,
    WORD_COLUMNS,
    build_score_rows,
    format_comparison,
    format_json_line,
    format_predictions,
    format_tsv,
    write_output,
)
from lmtrain.errors import InputError, Interrupted, LmtrainError
from lmtrain.utils.console import create_progress_bar, log_message, quote_argument

T = TypeVar("T")


def run_train(args: argparse.Namespace) -> None:
    train = partial(lmtrain.train, args.config, work_dir=args.work_dir)
    if run := _call_with_torchrun_support(train, args.overrides):
        _print_run_result(run)


def run_resume(args: argparse.Namespace) -> None:
    resume = partial(lmtrain.resume, args.restart_dir)
    if run := _call_with_torchrun_support(resume, args.overrides):
        _print_run_result(run)


def run_eval(args: argparse.Namespace) -> None:
    from lmtrain.runs.metrics import format_record_json

    evaluate = partial(lmtrain.evaluate, args.ckpt, split=args.split, text=args.text)
    evaluation = _call_with_torchrun_support(evaluate, args.overrides)
    if evaluation is not None:
        print(format_record_json(evaluation.to_record()) if args.json else evaluation)


def run_predict(args: argparse.Namespace) -> None:
    is_piped = not args.operands and not sys.stdin.isatty()
    model = _load_model(args, "predict:piped" if is_piped else "predict")
    if args.operands:
        prompts: Iterator[str] = iter([" ".join(args.operands)])
    elif is_piped:
        prompts = chain.from_iterable(_read_input_batches(None, args.overrides))
    else:
        prompts = _read_interactive_prompts()
    for index, prompt in enumerate(prompts):
        predictions = model.predict(prompt, args.top)
        if args.json:
            write_output(format_json_line(predictions, _get_cache_fields(model)))
        else:
            separator = "\n" if is_piped and index > 0 else ""
            write_output(separator + format_predictions(predictions))


def run_generate(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    chunks = _load_model(args, "generate").stream(args.prompt, args.words, **options)
    for chunk in chain([args.prompt], chunks, "\n"):
        write_output(chunk)


def run_score(args: argparse.Namespace) -> None:
    if len(args.operands) > 1:
        raise InputError(f"score accepts at most one file, got {shlex.join(args.operands)}")
    path = Path(args.operands[0]).expanduser() if args.operands not in ([], ["-"]) else None
    if path and not path.exists():
        raise InputError(
            f"file not found: {path}. To score a sentence, pipe it to standard input with echo"
        )
    model = _load_model(args, "score:running-context" if args.running_context else "score")
    if path is None and sys.stdin.isatty():
        log_message("Enter a line to score. Press Ctrl-D to exit.")
    line_batches = _read_input_batches(path, args.overrides)
    score_batches = model.score_portions(
        line_batches, per_word=args.per_word, running_context=args.running_context
    )
    columns = WORD_COLUMNS if args.per_word else LINE_COLUMNS
    cache_fields = _get_cache_fields(model)
    # Written with the first batch, so that an input error leaves standard output empty.
    pending_header = "" if args.json else format_tsv([(*columns, *cache_fields)])
    with create_progress_bar(desc="Scoring", unit=" lines", disabled=sys.stdout.isatty()) as bar:
        for scores in score_batches:
            if args.json:
                output = "".join(format_json_line(score, cache_fields) for score in scores)
            else:
                rows = chain.from_iterable(map(build_score_rows, scores))
                output = format_tsv((*row, *cache_fields.values()) for row in rows)
            write_output(pending_header + output)
            pending_header = ""
            bar.update(len(scores))
    write_output(pending_header)


def run_compare(args: argparse.Namespace) -> None:
    from lmtrain.runs.reports import find_differing_keys, group_comparable_runs, plot_run_comparison

    groups = group_comparable_runs(args.directories)
    if args.plot:
        plot_run_comparison(groups, args.plot)
    config_keys = find_differing_keys([run for group in groups for run in group])
    write_output(format_comparison(groups, config_keys))
    if len(groups) > 1:
        log_message(
            "Runs separated by a blank line are not ranked against each other: their vocabulary, "
            "evaluation text or evaluation settings differ, or an evaluation is missing."
        )


def run_prepare(args: argparse.Namespace) -> None:
    from lmtrain.config.resolution import load_config
    from lmtrain.data import statistics
    from lmtrain.data.corpus import load_corpus, validate_unknown_rate

    corpus = load_corpus(load_config(args.config, args.overrides).data)
    validate_unknown_rate(corpus)
    for line in statistics.describe_preprocessing(corpus):
        log_message(line)
    if args.json:
        print(json.dumps(statistics.compute_corpus_statistics(corpus)))
    else:
        print(statistics.format_corpus_statistics(corpus))


def run_configs(args: argparse.Namespace) -> None:
    from lmtrain.config.parsing import find_bundled_config, list_bundled_configs

    if args.name:
        print(find_bundled_config(args.name).read_text(encoding="utf-8"), end="")
        return
    for name, path in list_bundled_configs().items():
        summary_comment = path.read_text(encoding="utf-8").partition("\n")[0]
        print(f"{name:<19}{summary_comment.removeprefix('# ')}")


def _call_with_torchrun_support(
    function: Callable[[list[str]], T], overrides: list[str]
) -> T | None:
    """Return `function(overrides)`. Under torchrun, return None on every rank except 0."""
    from lmtrain.distributed.processes import apply_torchrun_devices, get_torchrun_rank_info

    rank_info = get_torchrun_rank_info()
    is_rank_zero = rank_info is None or rank_info.rank == 0
    try:
        result = function(apply_torchrun_devices(overrides))
    except (LmtrainError, OSError) as error:
        if isinstance(error, Interrupted) and not is_rank_zero:
            sys.exit(error.exit_status)
        if rank_info and rank_info.world_size > 1:
            from lmtrain.distributed.context import broadcast_startup_error

            broadcast_startup_error(error, rank_info)
        raise
    return result if is_rank_zero else None


def _print_run_result(run: "lmtrain.Run") -> None:
    """Print the test result and, if `train.prompt` is set, a completion and example commands."""
    from lmtrain.config.resolution import load_run_config
    from lmtrain.runs.directory import RunDirectory

    print(run.test, flush=True)
    config = load_run_config(RunDirectory(run.folder).config_path)
    prompt = config.train.prompt
    if prompt is None:
        return
    model = lmtrain.load(run, {"train.device": "cpu", "eval.cache_size": 0})
    completion = prompt
    for chunk in model.stream(prompt, 30, temperature=0.7, top_k=10, seed=config.seed):
        completion += chunk.rstrip("\n")
        if chunk in (".", "!", "?", "\u3002", "\n"):
            break
    quoted_directory, quoted_prompt = quote_argument(str(run.folder)), quote_argument(prompt)
    log_message(
        f"\nSample completion:\n  {completion}\n\nExample commands:\n"
        f"  lmtrain predict --ckpt {quoted_directory} {quoted_prompt}\n"
        f"  lmtrain generate --ckpt {quoted_directory} --prompt {quoted_prompt}\n"
        f"  echo {quoted_prompt} | lmtrain score --ckpt {quoted_directory} --per-word\n"
        "  lmtrain train --config text.yaml data.source=YOUR_TEXT.txt"
    )


def _load_model(args: argparse.Namespace, command: str) -> "lmtrain.Model":
    from lmtrain.config.parsing import parse_overrides
    from lmtrain.config.validation import validate_override_keys

    validate_override_keys(parse_overrides(args.overrides), command)
    model = lmtrain.load(args.ckpt, args.overrides)
    if model.cache_size:
        log_message(f"Using a neural cache of {model.cache_size:,} tokens.")
    return model


def _get_cache_fields(model: "lmtrain.Model") -> dict[str, int]:
    """Return the fields that record neural cache use in results, which are saved without logs."""
    return {"cache_size": model.cache_size} if model.cache_size else {}


def _read_input_batches(path: Path | None, overrides: list[str]) -> Iterator[list[str]]:
    """Read `path` or standard input, in the encoding from `overrides`, not from the checkpoint."""
    from lmtrain.config.parsing import parse_overrides
    from lmtrain.config.resolution import restore_config
    from lmtrain.data.tokenization import ENCODING_ERROR_HINT
    from lmtrain.utils.files import read_line_batches

    encoding_overrides = [item for item in overrides if "data.encoding" in parse_overrides([item])]
    encoding = restore_config({}, encoding_overrides).data.encoding
    return read_line_batches(path, encoding, error_hint=ENCODING_ERROR_HINT)


def _read_interactive_prompts() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (enables history and line editing in `input`)
    log_message("Enter the start of a sentence. Press Ctrl-D to exit.")
    with suppress(EOFError):
        while True:
            # `input` writes its prompt to standard output, which may be redirected to a file.
            yield input("> " if sys.stdout.isatty() else "")
    log_message("")
