"""Offloading on dry-run GPUs with particular hosts. The checks are in host_cards.py."""

from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("host_cards.py")
RACES = (
    "the_scaler_reads_what_has_arrived values_on_the_host_are_read_once_they_have_arrived "
    "a_pinned_batch_may_be_refilled_after_the_step "
    "gradients_are_awaited_beside_the_thread_that_launches_kernels"
)


@pytest.mark.parametrize(
    ("checks", "card"),
    [
        (
            "pinned_memory_is_packed_and_given_back a_tied_weight_has_one_gradient_buffer",
            {"memory": "8GiB"},
        ),
        (
            "a_model_four_times_the_card_trains_with_little_pinned",
            {"memory": "1GiB", "host_memory": "32GiB", "pinned_limit": "512MiB"},
        ),
        ("sixty_gib_touch_no_page", {"memory": "8GiB"}),
        ("the_default_budget_is_a_share_of_the_host", {"memory": "2GiB", "host_memory": "16GiB"}),
        (
            "long_samples_that_cannot_be_recomputed_are_refused_early "
            "long_samples_are_measured_within_the_host",
            {"memory": "24GiB", "host_memory": "32GiB"},
        ),
        (RACES, {"memory": "8GiB"}),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_on_a_dry_run_gpu(make_gpu, checks, card):
    make_gpu(**card).run_python(CHECKS, args=checks.split())


def test_four_bit_blocks(make_gpu):
    pytest.importorskip("bitsandbytes")
    make_gpu(memory="8GiB").run_python(CHECKS, args=["four_bit_blocks_are_recomputed"])
