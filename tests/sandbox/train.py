"""Uses loader workers, a store, the dry-run GPU and checkpoint files."""

import os
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed

import vramgov.dryrun

if __name__ == "__main__":
    assert vramgov.dryrun.active()
    assert "dryrun" not in Path(f"/proc/{os.getppid()}/maps").read_text()
    data = torch.arange(32.0).view(8, 4)
    for start in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context=start)
        assert torch.equal(torch.cat(list(loader)), data)
    store = torch.distributed.TCPStore("127.0.0.1", 0, 1, is_master=True)
    store.set("key", "value")
    model = torch.nn.Linear(4, 4).cuda()
    model(data.cuda()).sum().backward()
    torch.save({"model": model.state_dict(), "data": data}, "notes")
    safetensors.torch.save_file({"data": data}, "latest/deep/weights")
    assert torch.equal(torch.load("notes", mmap=True)["data"], data)
    assert torch.equal(safetensors.torch.load_file("latest/deep/weights")["data"], data)
