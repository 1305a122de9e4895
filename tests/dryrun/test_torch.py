"""Torch's own CUDA code on the dry-run GPU."""

import os

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dryrun.test_dryrun import GIB, MIB, Device, neighbour
from support.gpu import needs_cuda_torch
from support.processes import (
    card_with_segments,
    runs_in,
)
from vramgov import dryrun

CARDS = (
    card_with_segments(False, memory="4GiB", count=2, capability=(8, 6)),
    card_with_segments(True, memory="4GiB", count=2, capability=(9, 0)),
)
pytestmark = [needs_cuda_torch, runs_in(*CARDS)]


@pytest.fixture(autouse=True)
def _nothing_is_unsupported(capfd):
    yield
    assert "vramgov:" not in capfd.readouterr().err


def test_the_allocator_and_the_driver_agree():
    expandable = "expandable_segments:True" in os.environ["PYTORCH_CUDA_ALLOC_CONF"]
    gpu = Device(1)
    assert torch.cuda.device_count() == 2 and gpu.holders() == {}
    properties = torch.cuda.get_device_properties(1)
    assert (properties.total_memory, f"GPU-{properties.uuid}") == (4 * GIB, gpu.uuid)
    assert properties.max_threads_per_multi_processor in (1536, 2048)
    kept = torch.empty(GIB, dtype=torch.uint8, device="cuda:1")
    assert torch.cuda.memory_snapshot()[0]["is_expandable"] == expandable
    assert gpu.used_bytes() == torch.cuda.memory_reserved(1) + 300 * MIB
    assert torch.cuda.mem_get_info(1) == (4 * GIB - gpu.used_bytes(), 4 * GIB)
    del kept
    torch.cuda.empty_cache()
    assert gpu.used_bytes() == 300 * MIB
    with neighbour(2 * GIB), pytest.raises(torch.OutOfMemoryError, match=r"capacity of 4\.00 GiB"):
        torch.empty(2 * GIB, dtype=torch.uint8, device="cuda")
    torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")


def test_copies_and_waits():
    sent = torch.arange(1000).pin_memory()
    assert sent.is_pinned() and not torch.ones(1).is_pinned()
    before = dryrun.synchronisations()
    torch.cuda.set_sync_debug_mode("error")
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        there = sent.to("cuda", non_blocking=True)
        event = torch.cuda.current_stream().record_event()
    torch.cuda.current_stream().wait_event(event)
    with pytest.raises(RuntimeError, match="synchronizing"):
        there[3].item()
    torch.cuda.set_sync_debug_mode("default")
    assert event.query() and dryrun.synchronisations() == before
    assert there[3].item() == 3
    event.synchronize()
    torch.cuda.synchronize()
    assert dryrun.synchronisations() == before + 3
    assert torch.equal(there.clone().to("cuda:1").cpu(), sent)
    state = torch.cuda.get_rng_state()
    torch.nn.functional.dropout(torch.ones(8, device="cuda"))
    assert not torch.equal(torch.cuda.get_rng_state(), state)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def assert_trains(make_model, loss_of):
    for dtype, options in [
        (torch.float32, {"foreach": True}),
        (torch.float64, {"foreach": False}),
        (torch.bfloat16, {"fused": True}),
        (torch.float16, {"fused": True}),
    ]:
        mixed = dtype.itemsize == 2
        model = make_model().to("cuda", torch.float32 if mixed else dtype).train()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
        allocated = []
        for _ in range(3):
            with torch.autocast("cuda", dtype, enabled=mixed):
                scaler.scale(loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            allocated.append(torch.cuda.memory_allocated())
        assert len(optimizer.state) == len(list(model.parameters()))
        assert allocated[1] == allocated[2]


def test_models_train():
    hf = pytest.importorskip("transformers")
    tokens = torch.randint(100, (2, 32)).cuda()
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 100}
    for make_model in (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=128, **sizes)),
        lambda: hf.BertForMaskedLM(hf.BertConfig(hidden_size=128, **sizes)),
    ):
        assert_trains(make_model, lambda model: model(tokens, labels=tokens).loss)
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    images = torch.randn(2, 3, 32, 32, device="cuda")
    assert_trains(
        lambda: hf.ResNetForImageClassification(config),
        lambda model: model(images.to(model.dtype)).logits.sum(),
    )


def test_each_attention_backend_runs():
    for backend in ("FLASH", "EFFICIENT", "CUDNN"):
        query = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.half, requires_grad=True)
        with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
            result = torch.nn.functional.scaled_dot_product_attention(query, query, query)
        assert backend in result.grad_fn.name().upper()
        result.sum().backward()
