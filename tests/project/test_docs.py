"""The manual: its Python samples run, its commands parse, and its links lead somewhere."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from project.doc_samples import PAGES, blocks, run
from support.processes import (
    on_card,
)
from vramgov._cli.main import parse

SAMPLES = blocks("python")


def test_the_python_samples_are_found():
    assert len(SAMPLES) > 10


@on_card(memory="24GiB")
@pytest.mark.parametrize(
    ("page", "code"),
    SAMPLES,
    ids=[f"{page.name}:{len(code) - len(code.lstrip()) + 1}" for page, code in SAMPLES],
)
def test_a_python_sample_runs(page, code, tmp_path, monkeypatch):
    for library in ("transformers", "accelerate", "lightning", "bitsandbytes"):
        pytest.importorskip(library)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    run(page, code)


def test_the_commands_parse():
    lines = [line for _, code in blocks("sh") for line in code.replace("\\\n", " ").splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("vramgov ")]
    assert len(commands) > 10
    for command in commands:
        parse(command[1:])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


def test_the_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
