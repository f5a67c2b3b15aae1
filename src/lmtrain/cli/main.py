"""Parse arguments, dispatch to a subcommand, and map errors to exit codes."""

import argparse
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TextIO

from lmtrain import __version__
from lmtrain.cli import commands
from lmtrain.errors import InputError, LmtrainError
from lmtrain.utils.console import escape_control_characters

_CONFIG_HELP = "path of a YAML file or, if no such file exists, name of a bundled config"
_JSON_HELP = "print only JSON"
_KEY_VALUE_PATTERN = re.compile(r"[\w.]+=\S*")
_INVALID_PATH_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` and return its exit status."""
    args = _parse_arguments(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output is always UTF-8, so that it does not depend on the locale.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        args.handler(args)
        sys.stdout.flush()
    except LmtrainError as error:
        _print_error(error)
        return error.exit_status
    except BrokenPipeError:
        _redirect_to_devnull(sys.stdout)
        return 1
    except OSError as error:
        _print_error(f"{error.filename}: {error.strerror}" if error.filename else error)
        return InputError.exit_status if isinstance(error, _INVALID_PATH_ERRORS) else 1
    except KeyboardInterrupt:
        _print_error("interrupted")
        return 128 + signal.SIGINT
    return 0


def _print_error(message: object) -> None:
    text = escape_control_characters(f"lmtrain: {message}", allowed_characters="\n")
    try:
        print(text, file=sys.stderr)
    except OSError:
        _redirect_to_devnull(sys.stderr)


def _redirect_to_devnull(stream: TextIO) -> None:
    """Prevent a second error when Python flushes the broken `stream` at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _build_parser()
    # argparse accepts one contiguous group of positionals, but overrides are valid anywhere.
    args, unparsed = parser.parse_known_args(argv)
    if unparsed:
        if "overrides" not in args or any(re.match(r"-\S+$", argument) for argument in unparsed):
            parser.error(
                f"unrecognized arguments: {' '.join(unparsed)} (pass config overrides as key=value)"
            )
        args.overrides += unparsed
    if "operand" in args:
        positionals = ([] if args.operand is None else [args.operand]) + args.overrides
        args.operands = _select_operands(positionals)
        args.overrides = [argument for argument in positionals if argument not in args.operands]
    return args


def _select_operands(positionals: list[str]) -> list[str]:
    """Return the `positionals` that are not overrides. Text and file names may contain "=" too."""
    from lmtrain.config.schema import SECTIONS, Config

    key_patterns = (rf"{name}\.\w+" if name in SECTIONS else name for name in Config.model_fields)
    override_pattern = re.compile(f"({'|'.join(key_patterns)})=")
    operands = [argument for argument in positionals if not override_pattern.match(argument)]
    if len(operands) > 1:
        return [operand for operand in operands if not _KEY_VALUE_PATTERN.fullmatch(operand)]
    return operands


def _parse_path(argument: str) -> Path:
    if not argument:
        raise argparse.ArgumentTypeError("path must not be empty")
    return Path(argument).expanduser()


class _EscapingArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape_control_characters(message))


def _build_parser() -> argparse.ArgumentParser:
    parser = _EscapingArgumentParser(
        prog="lmtrain",
        description="Train word-level language models.",
        epilog="Example: lmtrain train --config demo.yaml",
    )
    parser.add_argument("--version", action="version", version=f"lmtrain {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str,
        handler: Callable[[argparse.Namespace], None],
        summary: str,
        example_override: str = "",
        operand: tuple[str, str] | None = None,
    ) -> argparse.ArgumentParser:
        """Add a subcommand and return its parser. `operand` is (metavar, help)."""
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description)
        subparser.set_defaults(handler=handler)
        if operand:
            subparser.add_argument("operand", nargs="?", metavar=operand[0], help=operand[1])
        if example_override:
            help_text = f"config overrides, such as {example_override}"
            subparser.add_argument(
                "overrides", nargs="*", default=[], metavar="key=value", help=help_text
            )
        if name in ("eval", "predict", "generate", "score"):
            help_text = "checkpoint file, or run directory (uses its best.pt)"
            subparser.add_argument(
                "--ckpt", type=_parse_path, required=True, metavar="PATH", help=help_text
            )
        return subparser

    train = add_command("train", commands.run_train, "train and test a model", "optimizer.lr=3e-4")
    train.add_argument("--config", required=True, help=_CONFIG_HELP)
    help_text = "run directory to create or resume (default: a new directory in runs/)"
    train.add_argument("--work-dir", type=_parse_path, metavar="DIR", help=help_text)

    resume = add_command(
        "resume", commands.run_resume, "resume or extend a run", "train.max_step=8000"
    )
    resume.add_argument(
        "--restart-dir", type=_parse_path, required=True, metavar="DIR", help="run directory"
    )

    evaluate = add_command(
        "eval", commands.run_eval, "measure a checkpoint's perplexity", "eval.batch_size=1"
    )
    input_group = evaluate.add_mutually_exclusive_group()
    help_text = "split of the run's corpus to evaluate (default: test)"
    input_group.add_argument("--split", type=str.lower, choices=("valid", "test"), help=help_text)
    help_text = "text file to evaluate instead of a split"
    input_group.add_argument("--text", type=_parse_path, metavar="FILE", help=help_text)
    evaluate.add_argument("--json", action="store_true", help=_JSON_HELP)

    predict = add_command(
        "predict",
        commands.run_predict,
        "show the most probable next words",
        "eval.mem_len=256",
        operand=("TEXT", "preceding words (default: each line of standard input)"),
    )
    help_text = "number of predictions (default: 10)"
    predict.add_argument("--top", type=int, default=10, metavar="N", help=help_text)
    predict.add_argument("--json", action="store_true", help=_JSON_HELP)

    generate = add_command("generate", commands.run_generate, "generate text", "eval.mem_len=256")
    for flag, parse, default, metavar, help_text in (
        ("--prompt", str, "", "TEXT", "text to continue"),
        ("--words", int, 100, "N", "number of words to generate (default: 100)"),
        ("--temperature", float, 1.0, "T", "sampling temperature; 0 is greedy (default: 1)"),
        ("--top-k", int, None, "K", "sample only from the K most probable words"),
        ("--top-p", float, None, "P", "sample only from the top words of cumulative probability P"),
        ("--seed", int, None, "N", "random seed, for reproducible output (default: random)"),
    ):
        generate.add_argument(flag, type=parse, default=default, metavar=metavar, help=help_text)

    score = add_command(
        "score",
        commands.run_score,
        "compute each line's log-probability",
        "data.encoding=latin-1",
        operand=("FILE", "text file with one sentence per line (default: standard input)"),
    )
    for flag, help_text in (
        ("--per-word", "print each word's surprisal in bits"),
        ("--running-context", "condition each line on the preceding lines"),
        ("--json", "print one JSON object per input line"),
    ):
        score.add_argument(flag, action="store_true", help=help_text)

    compare = add_command("compare", commands.run_compare, "compare runs in a table")
    compare.add_argument(
        "directories", nargs="+", type=_parse_path, metavar="DIR", help="run directories"
    )
    help_text = "plot the validation curves to a .png, .svg or .pdf file"
    compare.add_argument("--plot", type=_parse_path, metavar="FILE", help=help_text)

    prepare = add_command(
        "prepare", commands.run_prepare, "cache a corpus and show its statistics", "data.source=ptb"
    )
    prepare.add_argument("--config", required=True, help=_CONFIG_HELP)
    prepare.add_argument("--json", action="store_true", help=_JSON_HELP)

    configs = add_command("configs", commands.run_configs, "list the bundled configs, or print one")
    configs.add_argument("name", nargs="?", metavar="NAME", help="name of the config to print")
    return parser
