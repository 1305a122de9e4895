"""In which processes the dry-run GPU works out values, and that doing so changes nothing else."""

import os
import subprocess
import sys
from dataclasses import astuple

import pytest

from support.call import python_calling
from support.gpu import needs_cuda_torch
from vramgov import dryrun

pytestmark = needs_cuda_torch


def run(env, function, *args, prefix=()):
    command = [*prefix, *python_calling(function, *args)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def add_positions(first_import="torch"):
    __import__(first_import)
    import torch

    print(torch.arange(5, device="cuda").sum().item())


@pytest.mark.parametrize("first_import", ["vramgov._torch", "vramgov._torch.layout"])
def test_values_start_while_vramgov_imports_torch(first_import):
    with dryrun.Card() as card:
        done = run(card.environ(), add_positions, first_import)
    assert (done.stdout, done.stderr) == ("10\n", "")


def test_values_can_be_left_out_even_within_a_card_that_has_them():
    with dryrun.Card() as outer, dryrun.Card(values=False) as inner:
        assert run(inner.environ(outer.environ()), add_positions).stdout == "0\n"


def test_a_limited_job_has_values():
    limited = [sys.executable, "-m", "vramgov", "run", "--budget", "1GiB", "--"]
    with dryrun.Card() as card:
        assert run(card.environ(), add_positions, prefix=limited).stdout == "10\n"


def test_a_python_that_cannot_load_vramgov_goes_on_without_values(tmp_path):
    (tmp_path / "__init__.py").write_text("import a_module_for_another_python")
    command = [sys.executable, "-c", "import torch; print(torch.ones(1).cuda().device)"]
    with dryrun.Card() as card:
        env = card.environ() | {"VRAMGOV_PACKAGE": str(tmp_path)}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert done.stdout == "cuda:0\n" and "goes on without vramgov._dryrun.values" in done.stderr


def count_modes():
    import torch

    print(len(torch.overrides._get_current_function_mode_stack()))


def test_a_process_that_has_left_the_card_is_left_alone():
    with dryrun.Card() as card:
        env = card.environ() | {"LD_PRELOAD": os.environ.get("LD_PRELOAD", "")}
        assert run(env, count_modes).stdout == "0\n"


def measure_training():
    import torch
    import transformers

    import vramgov

    model = transformers.ResNetModel(transformers.ResNetConfig(depths=[1] * 4)).cuda().train()
    optimizer = torch.optim.AdamW(model.parameters())
    encoder = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda().eval()

    def loss_of(images):
        with torch.autocast("cuda"):
            return model(images).pooler_output.float().mean()

    def report():
        stats = torch.cuda.memory_stats()
        print(stats["allocated_bytes.all.peak"], stats["allocated_bytes.all.allocated"])
        print(dryrun.synchronisations(), astuple(dryrun.counters())[:6])

    with torch.no_grad():
        encoder(torch.ones(4, 512, 256, device="cuda"))
    report()
    for _ in range(2):
        loss_of(torch.ones(8, 3, 64, 64).cuda()).backward()
        optimizer.step()
    report()
    policy = vramgov.Policy(max_micro_batch=4)
    with vramgov.Governor(model.eval(), optimizer, policy=policy) as governor:
        for _ in range(2):
            governor.step(torch.ones(8, 3, 64, 64), loss_of)
    report()


def test_values_change_no_allocation_copy_or_wait():
    with dryrun.Card() as card, dryrun.Card(values=False) as plain:
        figures = [run(either.environ(), measure_training).stdout for either in (card, plain)]
    assert figures[0] == figures[1]
