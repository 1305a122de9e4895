"""The values that a program reads on the dry-run GPU."""

import copy
import io
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import vramgov
from support.gpu import needs_cuda_torch
from support.processes import (
    on_card,
)
from vramgov import dryrun

transformers = pytest.importorskip("transformers")
pytestmark = [needs_cuda_torch, on_card(count=2)]

MIB = 1 << 20
POISON = -1


def positions(count=6):
    """Made by a kernel, so the card itself does not hold them."""
    return torch.arange(count, device="cuda") + 1


def llama(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=400, num_hidden_layers=1, **sizes, **options)
    return transformers.LlamaForCausalLM(config).cuda()


def written(tensor):
    tensor[1:3] = 0
    tensor.view(2, 3)[1].mul_(2)
    return F.relu(tensor.sub_(1), inplace=True)


def copied_each(tensor):
    targets = [torch.empty_like(tensor), torch.zeros_like(tensor)]
    torch._foreach_copy_(targets, [tensor, tensor * 2])
    return targets[0] + targets[1]


@pytest.mark.parametrize(
    "work",
    [
        lambda x: (x > 2).cumsum(0),
        lambda x: x[x % 2 == 0],
        lambda x: (x > 4).nonzero(),
        lambda x: x.masked_select(x < 3),
        lambda x: torch.stack((x // 2).unique(return_counts=True)),
        lambda x: (x // 2).unique_consecutive(),
        lambda x: x.bincount(),
        lambda x: x.repeat_interleave(x),
        lambda x: F.one_hot(x),
        lambda x: x[: x[2]].float().mean(),
        lambda x: x.to(torch.int16).view(2, 3).t(),
        lambda x: copy.deepcopy([x, x[2:]])[1],
        written,
        copied_each,
    ],
)
def test_what_does_not_come_from_the_weights_is_as_on_the_cpu(work):
    result, expected = work(positions()), work(torch.arange(6) + 1)
    assert result.is_cuda and result.shape == expected.shape
    assert result.tolist() == expected.tolist()
    torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda x: x[2].item(), 3),
        (lambda x: bool((x > 0).all()), True),
        (lambda x: x.tolist(), [1, 2, 3, 4, 5, 6]),
        (lambda x: x.cpu().tolist(), [1, 2, 3, 4, 5, 6]),
        (lambda x: torch.zeros(6).copy_(x).tolist(), [1, 2, 3, 4, 5, 6]),
        (lambda x: torch.zeros(12, dtype=x.dtype)[::2].copy_(x).tolist(), [1, 2, 3, 4, 5, 6]),
        (lambda x: len(x.nonzero()), 6),
        (lambda x: len(x.unique()), 6),
        (lambda x: x.equal(x + 0), True),
    ],
)
def test_each_read_waits_once(read, expected):
    tensor, before = positions(), dryrun.synchronisations()
    assert read(tensor) == expected
    assert dryrun.synchronisations() == before + 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            read(tensor)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_only_the_jobs_own_copies_are_counted():
    before = dryrun.counters()
    assert (torch.ones(100, dtype=torch.long).cuda() * 2).cpu().sum() == 200
    after = dryrun.counters()
    assert after.to_device_bytes - before.to_device_bytes == 800
    assert after.to_host_bytes - before.to_host_bytes == 800


@pytest.mark.parametrize("count", [6, MIB])
@pytest.mark.parametrize(
    "download",
    [
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: torch.empty(len(x), dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True),
    ],
)
def test_an_asynchronous_copy_is_poison_until_the_wait(download, count):
    on_host = download(positions(count))
    back = on_host[2:].to("cuda", non_blocking=True)
    assert on_host[:6].tolist() == [POISON] * 6
    torch.cuda.synchronize()
    assert on_host.equal(torch.arange(count) + 1)
    assert back.min().item() == 3 and dryrun.counters().races == 0


def test_weights_keep_their_bytes_and_their_results_read_as_zero():
    layer = nn.Linear(4, 4)
    weight = layer.weight.detach().clone()
    on_card = layer.cuda().weight.detach()
    assert on_card.clone().cpu().equal(weight)
    assert torch.empty_like(on_card).copy_(on_card).cpu().equal(weight)
    assert on_card.to("cpu", non_blocking=True).to("cuda", non_blocking=True).cpu().equal(weight)
    with torch.no_grad():
        loss = layer(torch.ones(2, 4, device="cuda")).sum()
    assert loss.item() == 0 and loss.isfinite() and not loss > 0


def test_an_upload_keeps_the_values_of_its_moment():
    array, tensor = np.ones(4, dtype=np.int64), torch.ones(4, dtype=torch.long)
    total = torch.tensor(array, device="cuda") + tensor.cuda()
    array[:], tensor[:] = 7, 7
    assert total.tolist() == [2] * 4


def test_random_numbers_follow_the_cards_generator():
    state = torch.cuda.get_rng_state()
    first, second = (torch.randperm(50, device="cuda").tolist() for _ in range(2))
    assert first != second and sorted(first) == list(range(50))
    torch.cuda.set_rng_state(state)
    assert torch.randperm(50, device="cuda").tolist() == first


def test_values_are_printed_saved_and_loaded():
    assert repr(positions(2).int()) == "tensor([1, 2], device='cuda:0', dtype=torch.int32)"
    torch.save(positions(), saved := io.BytesIO())
    for device in ("cpu", "cuda:0", "cuda:1"):
        loaded = torch.load(io.BytesIO(saved.getvalue()), map_location=device)
        assert loaded.device == torch.device(device) and loaded.sum().item() == 21


def test_threads_and_backward_passes_have_values():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: positions().sum().item()).result() == 21
    seen = []

    def block(inputs):
        seen.append(positions().sum().item())
        return inputs[positions() > 2].exp()

    inputs = torch.ones(6, device="cuda", requires_grad=True)
    checkpoint(block, inputs, use_reentrant=False).sum().backward()
    assert seen == [21, 21]


def test_a_default_device_does_not_reach_the_hosts_work():
    with torch.device("cuda"):
        total = torch.zeros((), dtype=torch.long)
        for _ in range(200):
            total += torch.ones((), dtype=torch.long)
        assert total.item() == 200


def test_compiled_code_stays_one_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: (x * 2).relu() + x.shape[0], backend=backend, fullgraph=True)
    for _ in range(2):
        assert compiled(positions()).shape == (6,)
    assert len(graphs) == 1 and positions().sum().item() == 21


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_finds_no_infinity_and_grows(fused):
    model = nn.Linear(4, 4).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(init_scale=8.0, growth_interval=2)
    for _ in range(5):
        scaler.scale(model(torch.ones(4, device="cuda")).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 32 and len(optimizer.state) == 2


@pytest.mark.parametrize("do_sample", [False, True])
def test_generation_ends(do_sample):
    prompt = torch.ones(2, 8, dtype=torch.long, device="cuda")
    tokens = llama().eval().generate(prompt, max_new_tokens=3, do_sample=do_sample, max_time=20)
    assert tokens.shape == (2, 11) and tokens[:, :8].equal(prompt)


@pytest.mark.parametrize("padding", [None, 0, 3])
def test_transformers_builds_a_square_mask_only_for_padding(padding, monkeypatch):
    masks, attend = [], F.scaled_dot_product_attention

    def spy(*args, attn_mask=None, **options):
        masks.append(attn_mask)
        return attend(*args, attn_mask=attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    tokens = torch.ones(2, 16, dtype=torch.long, device="cuda")
    mask = None if padding is None else (torch.arange(16) < 16 - padding).repeat(2, 1).cuda()
    llama(use_cache=False)(tokens, attention_mask=mask)
    assert [mask is not None for mask in masks] == [bool(padding)]


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(512, 512)
        self.counts = set()

    def forward(self, pair):
        hidden, mask = pair
        chosen = self.layer(hidden).tanh()[mask].exp()
        self.counts.add(len(chosen))
        return hidden.index_put((mask,), chosen), mask.roll(1)


def test_masks_keep_their_values_through_offloading_and_recomputation():
    model = nn.Sequential(*(Selecting() for _ in range(12))).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    mask = (positions(1024 * 512) % 4 == 0).view(1024, 512)
    torch.cuda.empty_cache()
    vramgov.wrap(model, optimizer, 380 * MIB + torch.cuda.memory_reserved())
    try:
        for _ in range(3):
            model((torch.ones(1024, 512, device="cuda"), mask))[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert "offload" in str(vramgov.plan_of(model))
    finally:
        vramgov.unwrap(model)
    assert all(block.counts == {1024 * 128} for block in model)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_large_weights_are_not_copied_on_the_host(dtype):
    weight = torch.ones(8 * MIB, dtype=dtype)
    before = resident_bytes()
    on_card = [weight.cuda() for _ in range(20)]
    on_card += [torch.zeros_like(on_card[0]).copy_(weight) for _ in range(20)]
    for tensor in on_card:
        weight.copy_(tensor)
    assert resident_bytes() - before < 8 * MIB


def test_following_values_does_not_make_autograd_add_out_of_place():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(_, weight):
            return weight.sum()

        @staticmethod
        def backward(_, gradient):
            return torch.zeros_like(weight).add_(gradient).mul_(2)

    weight = torch.ones(16 * MIB, device="cuda", requires_grad=True)
    loss = Twice.apply(weight) + Twice.apply(weight)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss.backward()
    assert torch.cuda.max_memory_allocated() - before < 2.5 * weight.nbytes
