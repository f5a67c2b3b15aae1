"""Test the predict, generate, score and eval --text commands."""

import csv
import io
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lmtrain
from lmtrain.cli.formatting import format_predictions
from lmtrain.utils.files import MAX_LINE_CHARACTERS

pytestmark = pytest.mark.usefixtures("plotting_disabled")
TSV_EDGE_CASE_LINES = [
    '"quoted',
    "a\tb",
    "NA",
    "null",
    "007",
    "=1+1",
    "+1 -1 @a",
    "-5",
    "\t=a",
    "'=a ''-b 's '",
    "$x$ \\n #",
    "\x1b[31m",
    "é 紅",
    "",
    " a ",
]


@pytest.fixture(autouse=True)
def standalone_checkpoint(run_cli, tiny_corpus):
    """Create m.pt, then delete its run directory, corpus and cache."""
    run_cli("train --config tiny.yaml --work-dir run data.min_freq=12 train.max_step=20")
    Path("run/best.pt").rename("m.pt")
    for directory in ("run", "corpus", "cache"):
        shutil.rmtree(directory)


@pytest.fixture
def set_stdin(monkeypatch):
    def replace_stdin(content, is_terminal=False):
        stream = io.TextIOWrapper(io.BufferedReader(io.BytesIO(content.encode())), "utf-8")
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stdin", stream)

    return replace_stdin


@pytest.fixture
def terminal_stdout(capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: self is sys.stdout, raising=False)


def score_lines(run_cli, lines, flags=""):
    Path("s.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return list(
        map(json.loads, run_cli(f"score --ckpt m.pt s.txt --json {flags}").out.splitlines())
    )


def test_predict_returns_sorted_probabilities_without_unk_or_renormalization(run_cli):
    output = run_cli(["predict", "--ckpt", "m.pt", "w5 x=1 zebra", "--json", "--top", "999"])
    assert "zebra" in output.err
    assert "w5" not in output.err
    probabilities = {
        prediction["word"]: prediction["probability"] for prediction in json.loads(output.out)
    }
    assert list(probabilities.values()) == sorted(probabilities.values(), reverse=True)
    assert "<unk>" not in probabilities
    assert 0.5 < sum(probabilities.values()) < 0.999


def test_predict_on_terminal_prints_bar_chart(run_cli, terminal_stdout):
    lines = run_cli("predict --ckpt m.pt w5 w6 --top 3").out.splitlines()
    assert len(lines) == 3
    assert lines[0].endswith("%  " + "█" * 30)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_predict_without_text_reads_each_stdin_line(run_cli, set_stdin, is_terminal):
    expected = [run_cli(["predict", "--ckpt", "m.pt", text, "--json"]).out for text in ("w5", "")]
    set_stdin("w5\n\n", is_terminal=is_terminal)
    assert run_cli("predict --ckpt m.pt --json").out == "".join(expected)


def test_generate_with_seed_is_deterministic_and_excludes_unk(run_cli):
    first, same_seed, other_seed = (
        run_cli(f"generate --ckpt m.pt --prompt w5 --words 300 --temperature 2 --seed {seed}").out
        for seed in (1, 1, 2)
    )
    assert first == same_seed != other_seed
    assert first.startswith("w5")
    assert len(first.split()) == 301
    assert "<" not in first
    assert run_cli("generate --ckpt m.pt").out != run_cli("generate --ckpt m.pt").out
    greedy_outputs = {
        run_cli(f"generate --ckpt m.pt {flag}").out
        for flag in ("--temperature 0", "--top-k 1", "--top-p 1e-9")
    }
    assert len(greedy_outputs) == 1


def test_score_returns_one_result_per_line_in_input_order(run_cli, set_stdin, monkeypatch):
    lines = ["w5 w6", "", "w7 " * 3000, "w5 w6", "  "]
    results = score_lines(run_cli, lines)
    assert [(result["line"], result["text"], result["tokens"]) for result in results] == list(
        zip(range(1, 6), lines, [3, 1, 3001, 3, 1], strict=True)
    )
    assert results[0].keys() == {"line", "text", "log_prob", "tokens", "unknown"}
    monkeypatch.setattr("lmtrain.utils.files._LINE_BLOCK_BYTES", 7)
    set_stdin("\ufeff" + "\r\n".join(lines))
    piped_lines = run_cli("score --ckpt m.pt --json eval.batch_size=1").out.splitlines()
    assert list(map(json.loads, piped_lines)) == [
        result | {"log_prob": pytest.approx(result["log_prob"], rel=1e-5)} for result in results
    ]
    assert score_lines(run_cli, []) == []


def test_score_of_unknown_word_is_unk_log_prob_plus_penalty(run_cli):
    unknown, literal_unk, known = score_lines(
        run_cli, ["w5 zebra", "w5 <unk>", "w5 w19"], "--per-word"
    )
    assert unknown["words"][1] == {
        "word": "zebra",
        "surprisal": None,
        "known": False,
        "start": 3,
        "end": 8,
    }
    assert (unknown["unknown"], literal_unk["unknown"], known["unknown"]) == (1, 1, 0)
    predictions = json.loads(run_cli("predict --ckpt m.pt w5 --json --top 999").out)
    unk_probability = 1 - sum(prediction["probability"] for prediction in predictions)
    known_word_bits = unknown["words"][0]["surprisal"] + unknown["words"][2]["surprisal"]
    expected_log_prob = math.log(unk_probability / 1e7) - known_word_bits * math.log(2)
    assert unknown["log_prob"] == pytest.approx(expected_log_prob, abs=1e-3)
    assert unknown["log_prob"] == pytest.approx(literal_unk["log_prob"])
    assert unknown["log_prob"] < known["log_prob"]


def test_score_tsv_round_trips_through_pandas(run_cli):
    """Read the TSV output with the Python code from docs/scoring.md."""
    import pandas as pd  # imported locally, so that the CUDA checks do not require pandas

    markdown = (Path(__file__).parents[1] / "docs/scoring.md").read_text("utf-8")
    code = re.search(r"(?s)```python\n(.*?)```", markdown)[1]

    def read_score_table(flags):
        Path("words.tsv").write_bytes(run_cli(f"score --ckpt m.pt s.txt {flags}").out.encode())
        variables = {"pd": pd}
        exec(code if flags else code.replace('"word"', '"text"'), variables)
        return variables["table"]

    for lines in (TSV_EDGE_CASE_LINES, ["007", "1.50"]):
        expected = score_lines(run_cli, lines, "--per-word")
        assert read_score_table("")["text"].tolist() == lines
        table = read_score_table("--per-word")
        words = [word for score in expected for word in score["words"]]
        for column in ("word", "known", "start", "end"):
            assert table[column].tolist() == [word[column] for word in words]
        assert table["surprisal"].isna().tolist() == [not word["known"] for word in words]


def test_tsv_output_escapes_formulas_but_not_numbers(run_cli):
    lines = ["=a", "+1", "-1", "@a", "\t=a", "'=a", "'s", "a=b"]
    expected = ["'=a", "'+1", "'-1", "'@a", "'\t=a", "''=a", "'s", "a=b"]
    results = score_lines(run_cli, lines)
    assert [result["text"] for result in results] == lines
    output = run_cli("score --ckpt m.pt s.txt").out
    rows = list(csv.DictReader(io.StringIO(output), delimiter="\t"))
    assert [row["text"] for row in rows] == expected
    assert float(rows[0]["log_prob"]) == pytest.approx(results[0]["log_prob"])
    assert run_cli("score --ckpt m.pt s.txt --per-word").out.split("\n")[1].split("\t")[2] == "'="
    assert format_predictions([lmtrain.Prediction("@-@", 0.5)]) == "'@-@\t0.5\n"


@pytest.mark.parametrize("command", ["score", "predict"])
def test_line_over_length_limit_is_rejected_before_it_is_read(run_cli, set_stdin, command):
    set_stdin("w5\n" + "w5 " * MAX_LINE_CHARACTERS)
    output = run_cli(f"{command} --ckpt m.pt --json", expected_status=2)
    assert "line 2 of standard input exceeds the limit of 1,000,000 characters" in output.err
    assert len(output.out.splitlines()) == 1
    assert sys.stdin.buffer.tell() < 1.5 * MAX_LINE_CHARACTERS


def test_api_accepts_text_up_to_length_limit():
    model, text = lmtrain.load("m.pt"), "w5".rjust(MAX_LINE_CHARACTERS)
    assert model.score(text).log_prob == model.score("w5").log_prob
    with pytest.raises(lmtrain.InputError, match="line 2 exceeds the limit"):
        model.score(["w5", text + " "])
    for method in (model.predict, model.generate):
        with pytest.raises(lmtrain.InputError, match="the prompt exceeds the limit"):
            method(text + " ")


def test_model_with_overflowing_weights_raises_instead_of_returning_nan():
    model = lmtrain.load("m.pt")
    with torch.no_grad():
        for parameter in model.module.parameters():
            parameter.mul_(1e30)
    Path("s.txt").write_text("w5 w6")
    for call in (
        lambda: model.score("w5"),
        lambda: model.score("w5", running_context=True),
        lambda: model.evaluate(text="s.txt"),
        lambda: model.predict("w5"),
        lambda: model.generate("w5"),
        lambda: model.generate("w5", temperature=0),
        lambda: model.generate("w5", top_k=2),
    ):
        with pytest.raises(lmtrain.InputError, match="the model's output is nan"):
            call()


@pytest.mark.parametrize("command", ["score", "score s.txt", "predict", "eval --text s.txt"])
def test_utf_8_input_with_other_encoding_is_rejected(run_cli, set_stdin, command):
    set_stdin("w5 w6 café\n")
    Path("s.txt").write_text("w5 w6 café\n", encoding="utf-8")
    output = run_cli(f"{command} --ckpt m.pt data.encoding=cp1252", expected_status=2)
    assert "has UTF-8 text, which data.encoding=cp1252 would misdecode" in output.err
    assert output.out == ""


def test_terminal_output_escapes_control_characters(run_cli, terminal_stdout):
    text = "w5 \x1b[2J \x9b \u202e"
    Path("s.txt").write_text(text, encoding="utf-8")
    for command in (
        ["score", "--ckpt", "m.pt", "s.txt"],
        ["score", "--ckpt", "m.pt", "s.txt", "--per-word"],
        ["predict", "--ckpt", "m.pt", text],
        ["generate", "--ckpt", "m.pt", "--prompt", text],
        ["score", "--ckpt", text],
    ):
        output = "".join(run_cli(command, expected_status=0 if "m.pt" in command else 2))
        assert "\\x1b" in output
        assert not set("\x1b\x9b\u202e") & set(output)


def test_eval_text_decodes_file_with_encoding_override(run_cli):
    Path("t.txt").write_bytes("w5 w6 café\r\nw7\r\n".encode("latin-1"))
    assert "data.encoding" in run_cli("eval --ckpt m.pt --text t.txt", expected_status=2).err
    result = json.loads(run_cli("eval --ckpt m.pt --text t.txt --json data.encoding=latin-1").out)
    assert (result["split"], result["tokens"], result["unknown_rate"]) == ("text", 6, 1 / 6)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("predict w5 --top 0", "top must be at least 1, got 0"),
        ("predict w5 eval.batch_size=2", "predict cannot change eval.batch_size"),
        ("predict w5 mem_len=2", "mem_len has a wrong or missing section"),
        ("predict mem_len=2 w5", "mem_len has a wrong or missing section"),
        ("score latin.txt", "latin.txt is not utf-8 text, at line 3"),
        ("generate --temperature -1", "at least 0 (greedy), got -1"),
        ("generate --temperature nan", "at least 0 (greedy), got nan"),
        ("generate --top-p 2", "top-p must be above 0 and at most 1, got 2"),
        ("generate --top-k 0", "top-k must be at least 1, got 0"),
        ("generate --words -1", "words must be at least 0, got -1"),
        ("generate model.n_layer=1", "generate cannot change"),
        ("score missing.txt", "file not found: missing.txt"),
        ("score a b", "one file"),
        ("score m.pt", "m.pt is binary"),
        ("score s.txt --running-context eval.batch_size=2", "cannot change eval.batch_size"),
        ("eval --text empty.txt", "empty.txt contains no words"),
        ("eval --text s.txt", "outside the vocabulary"),
        ("eval --text s.txt data.source=x", "cannot change data.source"),
    ],
)
def test_invalid_input_exits_with_error_and_empty_stdout(run_cli, command, expected_message):
    Path("s.txt").write_text("all unknown")
    Path("latin.txt").write_bytes(b"a\nb\ncaf\xe9\n")
    Path("empty.txt").write_text("\n")
    output = run_cli(f"{command} --ckpt m.pt", expected_status=2)
    assert expected_message in output.err
    assert output.out == ""


@pytest.mark.parametrize("command", ["score --json", "generate --words 1000000000"])
def test_piped_output_is_unbuffered_and_broken_pipe_prints_no_error(command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    arguments = [sys.executable, "-m", "lmtrain", *command.split(), "--ckpt", "m.pt"]
    with subprocess.Popen(arguments, bufsize=0, **pipes) as process:
        process.stdin.write(b"\n")
        assert process.stdout.read(1)
        process.stdout.close()
        assert process.communicate(b"w5 w6\n", timeout=60)[1] == b""
