"""Test that README.md and docs/ match the implementation."""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import REPOSITORY_ROOT, REQUIRES_POSIX, write_wrapped_text

from lmtrain.config.schema import FIELDS, SECTIONS

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
TUTORIAL_NAMES = ["own-text", "generating", "scoring", "comparing", "python"]


def test_config_reference_matches_generated_output():
    generated = subprocess.check_output(
        [sys.executable, REPOSITORY_ROOT / "scripts/config_reference.py"]
    )
    committed = (REPOSITORY_ROOT / "docs/config-reference.md").read_text()
    assert committed.split() == generated.decode().split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
        target = (page.parent / path).read_text("utf-8", errors="replace")  # may be an image
        headings = re.findall(r"^#+ (.+)", target, re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]


def test_documented_config_keys_exist_in_schema():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    text = re.sub(r"```python.*?```", "", text, flags=re.DOTALL)
    documented_keys = set(re.findall(rf"[` ]((?:{'|'.join(SECTIONS)})\.\w+)", text))
    assert len(documented_keys) > 50
    assert documented_keys - FIELDS.keys() == {
        "model.n_layers",
        "train.log",
        "train.txt",
        "train.py",
        "eval.py",
    }


@pytest.mark.usefixtures("plotting_disabled")
@REQUIRES_POSIX
def test_demo_and_tutorial_code_blocks_run_successfully(run_cli, monkeypatch):
    import pandas as pd  # imported locally, so that the CUDA checks do not require pandas

    def run_shell_command(command):
        echo_command, pipe_separator, command = command.rpartition(" | ")
        if pipe_separator:
            text = " ".join(shlex.split(echo_command)[1:]).encode()
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text))))
        command, _, output_path = command.partition(" > ")
        program, *arguments = shlex.split(command, comments=True)
        assert program == "lmtrain"
        output = run_cli(arguments + ["train.max_step=2"] * (arguments[0] == "train"))
        assert output.out
        if output_path:
            Path(output_path).write_text(output.out, encoding="utf-8")
        return output

    for name in ("book.txt", "YOUR_TEXT.txt"):
        write_wrapped_text(name)
    Path("sentences.txt").write_text("The object is called.\nIt returns a zebra.\n")
    stderr = run_shell_command("lmtrain train --config demo.yaml").err
    epilog = stderr.partition("Sample completion:")[2]
    completion, *example_commands = re.findall(r"^  (.+)", epilog, re.MULTILINE)
    assert re.fullmatch("This method is.+", completion)
    for page in TUTORIAL_NAMES:
        text = (REPOSITORY_ROOT / "docs" / f"{page}.md").read_text("utf-8")
        for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
            for command in block.splitlines() if language == "sh" else ():
                run_shell_command(command)
            if language == "python":
                exec(block, {"pd": pd})
    assert len(example_commands) == 4
    for command in example_commands:
        run_shell_command(command)
