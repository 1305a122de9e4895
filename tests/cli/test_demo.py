import subprocess
import sys

import pytest

from vramgov._cli.main import main
from vramgov.demo.text import read_words


@pytest.mark.alone
def test_the_demo_sees_all_that_it_claims(tmp_path):
    pytest.importorskip("plotly")
    command = [sys.executable, "-m", "vramgov", "demo", "-o", tmp_path / "demo.html"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("  yes  ") == 4
    assert done.stdout.endswith("demo.html\n")
    assert "other processes took memory" in (tmp_path / "demo.html").read_text()


@pytest.mark.whole_gpu
def test_the_demo_on_a_card(gpu, tmp_path):
    pytest.importorskip("plotly")
    output = gpu.run_python("-m", "vramgov", "demo", "-o", tmp_path / "demo.html").stdout
    assert ("dry-run GPU" in output) != gpu.real
    assert output.count("  yes  ") == (4 if gpu.real else 2)


def test_text_reads_the_same_however_it_was_saved(tmp_path):
    text = "Un café, s'il vous plaît.\n" * 50
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "windows").write_bytes(text.replace("\n", " \r\n").encode("utf-8-sig"))
    assert read_words(tmp_path / "clean") == read_words(tmp_path / "windows")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"too short", "has 2 words"), ("é".encode("utf-16") * 500, "UTF-8")],
)
def test_bad_data_is_named(tmp_path, capsys, content, cause):
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    assert main(["demo", "--data", str(tmp_path / "data")]) == 2
    assert cause in capsys.readouterr().err
