"""Each family's estimate against a plain loop."""

import gc

import pytest

from estimate.architectures import FACTORIES, TRANSFORMERS, config_of
from estimate.in_process import Estimator, plain_loop
from support.processes import (
    on_card,
)

# An estimate works out values in its own way.
pytestmark = on_card(memory="4TiB", values=False)

MODELS = [*TRANSFORMERS, *FACTORIES]
WITH_LORA = [
    "LlamaForCausalLM",
    "GPT2LMHeadModel",
    "T5ForConditionalGeneration",
    "timm:mixer_b16_224",
]


def model_named(name):
    model = config_of(name, **TRANSFORMERS[name]) if name in TRANSFORMERS else name
    if "detection" in name:
        model += "(min_size=224)"  # matching anchors is real work, on the CPU
    gc.collect()
    gc.freeze()  # or each run collects among all that has been imported
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in MODELS), *((name, {"lora_rank": 8}) for name in WITH_LORA)],
)
def test_the_peaks_are_those_of_a_plain_loop(name, options):
    estimator, model = Estimator(), model_named(name)
    found = estimator(model, batch_size=4, **options)
    allocated, reserved = plain_loop(estimator, model, 3, batch_size=4, **options)
    assert found["peak_allocated_bytes"] == pytest.approx(allocated, rel=1e-3)
    assert found["peak_reserved_bytes"] == pytest.approx(reserved, rel=1e-2)
    assert sum(found["at_peak"].values()) == found["total_bytes"]
    assert found["at_most"]["activations_bytes"] > 0
    assert not found["gaps"] and "may branch on values" not in " ".join(found["notes"])
    if options:
        assert found["trainable_parameters"] < found["parameters"] / 20


@pytest.mark.parametrize(
    "name",
    ["GPT2LMHeadModel", "BloomForCausalLM", "BertForPreTraining", "T5ForConditionalGeneration"],
)
def test_kept_outputs_take_what_they_do_in_a_plain_loop(name):
    estimator, model = Estimator(), model_named(name)
    found = estimator(model, batch_size=8)
    kept = found["outputs_kept"]
    assert kept["peak_allocated_bytes"] > 1.02 * found["peak_allocated_bytes"]
    truth = plain_loop(estimator, model, 4, keep_outputs=True, batch_size=8)
    assert [kept["peak_allocated_bytes"], kept["peak_reserved_bytes"]] == pytest.approx(
        truth, rel=1e-3
    )


# With a little less, the last two run for some steps before fragmentation ends them.
@pytest.mark.parametrize(
    "name",
    [
        "torchvision.models:resnet50",
        "Phi3ForCausalLM",
        "DistilBertForQuestionAnswering",
        "LlamaForSequenceClassification",
    ],
)
def test_the_job_runs_in_the_smallest_memory_and_above_but_not_below(name):
    estimator, model = Estimator(), model_named(name)
    found = estimator(model, batch_size=8)
    least = found["smallest_bytes"] - sum(found["allowances"].values())
    between = (least + found["peak_reserved_bytes"]) // 2
    assert least <= found["peak_reserved_bytes"]
    for room in (least, between):
        assert plain_loop(estimator, model, 10, room_bytes=room, batch_size=8)
    assert not plain_loop(estimator, model, 100, room_bytes=least - 2**21, batch_size=8)
