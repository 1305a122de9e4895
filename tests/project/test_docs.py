"""The manual: its Python samples run, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from project.doc_samples import PAGES, blocks
from vramgov._cli.main import parse


def test_the_python_samples_run(make_gpu, tmp_path):
    for library in ("transformers", "accelerate", "lightning", "bitsandbytes"):
        pytest.importorskip(library)
    script = Path(__file__).with_name("doc_samples.py")
    done = make_gpu(memory="24GiB").run_python(script, args=[str(tmp_path)])
    assert done.stdout.count("sample passed") == len(blocks("python")) > 10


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
