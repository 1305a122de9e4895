"""What people type is understood, or the message names the cause."""

import json
import shlex

import pytest

from vramgov import InvalidInput, _core
from vramgov._cli.main import main, parse


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1h30m", 5400),
        ("1 h 30 min", 5400),
        ("1d2h3m4.5s", 93784.5),
        ("1:30:05", 5405),
        ("1e3s", 1000),
        ("2s500ms", 2.5),
    ],
)
def test_times(text, seconds):
    assert _core.parse_seconds(text, "wait") == seconds


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (_core.parse_seconds, "1h30", "no unit after"),
        (_core.parse_seconds, "1:30", "hours or minutes"),
        (_core.parse_seconds, "1::30", "hours:minutes:seconds"),
        (_core.parse_seconds, "30m1h", "larger units"),
        (_core.parse_seconds, "1h30x", '"1h30x" has the unknown unit "x"'),
        (_core.parse_seconds, "1,5h", "comma"),
        (_core.parse_length, "1.5", "whole number"),
        (_core.parse_length, "inf", "too large"),
        (_core.parse_size, "80%", "only a budget"),
        (lambda *words: _core.parse_budget(*words, int), "120%", "at most 100%"),
    ],
)
def test_refusals(read, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(text, "it")


def test_lengths_and_shares():
    assert [_core.parse_length(text, "") for text in ("512", "32k", "1.5 K", "1M")] == [
        512,
        32768,
        1536,
        1 << 20,
    ]
    assert _core.parse_budget(" 12.5 % ", "", lambda: 8000) == 1000


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("estimate -g RTX 4090 gpt2", {"gpu": "RTX 4090", "model": "gpt2"}),
        ("estimate --gpu=4070 Ti Super t5", {"gpu": "4070 Ti Super", "model": "t5"}),
        ("estimate -g NVIDIA A100-SXM4-80GB m2m100", {"gpu": "NVIDIA A100-SXM4-80GB"}),
        ("estimate gpt2 -g 24 GB --timeout 1h 30m", {"gpu": "24 GB", "timeout": "1h 30m"}),
        ("estimate --json gpt2 --budget 80 %", {"model": "gpt2", "budget": "80 %"}),
        (
            "run --budget 8 GiB python a.py --size 1 G",
            {"budget": "8 GiB", "words": ["python", "a.py", "--size", "1", "G"]},
        ),
        ("run --budget=8 GiB -- m", {"budget": "8 GiB", "command": ["m"]}),
        ("set --max-wait 1 h 30 min 7", {"max_wait": "1 h 30 min", "run_dir": "7"}),
    ],
)
def test_values_need_no_quotes(line, wanted):
    assert wanted.items() <= vars(parse(shlex.split(line))).items()


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        ("NVIDIA GeForce RTX 3060 Laptop GPU", 6),
        ("NVIDIA GeForce RTX 3050 Laptop GPU", 4),
        ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", 6),
        ("NVIDIA RTX 2000 Ada Generation Laptop GPU", 8),
        ("NVIDIA GeForce RTX 2060 with Max-Q Design", 6),
        ("4090m", 16),
        ("RTX 4090", 24),
    ],
)
def test_cards_as_nvidia_smi_names_them(name, gib, capsys):
    main(["estimate", "--params", "1B", "--json", "--seq-len", "32k", "-g", *name.split()])
    assert json.loads(capsys.readouterr().out)["gpu"]["memory_bytes"] == gib << 30


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("estimate gpt2 --budget 80%", "name one with --gpu"),
        ("estimate gpt2 -g RTX 3080 Laptop GPU", "ambiguous"),
        ("run --budget 1G -- 'sh job.py'", "without them: -- sh job.py"),
    ],
)
def test_the_message_names_the_cause(line, cause, capsys):
    assert main(shlex.split(line)) == 2
    assert cause in capsys.readouterr().err
