"""The dry-run GPU: its driver, NVML, and torch on top of them."""

import ctypes
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import pytest

import vramgov
from support.call import python_calling
from support.cuda_calls import (
    OUT_OF_MEMORY,
)
from support.gpu import needs_cuda_torch
from support.processes import (
    on_card,
)
from vramgov import dryrun

MIB = 2**20
GIB = 2**30
NOT_SUPPORTED = 801


def run(card, function, *args, **variables):
    env = card.environ() | variables
    done = card.run(
        python_calling(function, *args), env=env, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done


class Device:
    """The driver and NVML, as a program without torch uses them."""

    class Memory(ctypes.Structure):
        _fields_ = (("version", c_uint), *((n, c_uint64) for n in ("total", "_", "free", "used")))

    class Process(ctypes.Structure):
        _fields_ = (("pid", c_uint), ("used", c_uint64), ("instances", c_uint * 2))

    def __init__(self, ordinal=0):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self.nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self.ordinal = ordinal
        assert self.cuda.cuInit(0) == self.nvml.nvmlInit_v2() == 0
        raw = ctypes.create_string_buffer(16)
        assert self.cuda.cuDeviceGetUuid_v2(raw, ordinal) == 0
        text = raw.raw.hex()
        self.uuid = f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"
        self.handle = c_void_p()
        assert self.nvml.nvmlDeviceGetHandleByUUID(self.uuid.encode(), byref(self.handle)) == 0

    def open(self):
        context = c_void_p()
        status = self.cuda.cuDevicePrimaryCtxRetain(byref(context), self.ordinal)
        return status or self.cuda.cuCtxPushCurrent_v2(context)

    def allocate(self, size):
        self.pointer = c_uint64()
        return self.cuda.cuMemAlloc_v2(byref(self.pointer), c_size_t(size))

    def free_bytes(self):
        free, total = c_size_t(), c_size_t()
        assert self.cuda.cuMemGetInfo_v2(byref(free), byref(total)) == 0
        return free.value

    def used_bytes(self):
        old, new = (c_uint64 * 3)(), self.Memory(version=ctypes.sizeof(self.Memory) | 2 << 24)
        assert self.nvml.nvmlDeviceGetMemoryInfo(self.handle, old) == 0
        assert self.nvml.nvmlDeviceGetMemoryInfo_v2(self.handle, byref(new)) == 0
        assert list(old) == [new.total, new.free, new.used]
        return new.used

    def holders(self):
        query, count = self.nvml.nvmlDeviceGetComputeRunningProcesses_v3, c_uint(0)
        assert query(self.handle, byref(count), None) == (7 if count.value else 0)
        found = (self.Process * count.value)()
        assert query(self.handle, byref(count), found) == 0
        return {process.pid: process.used for process in found}


def hold(size):
    gpu = Device()
    assert gpu.open() == gpu.allocate(int(size)) == 0
    # Like a data loader's worker, this one outlives a killed parent.
    if os.fork() == 0:
        print(gpu.cuda.cuInit(0), flush=True)
    sys.stdin.read()


@contextmanager
def neighbour(size):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_calling(hold, size), **pipes) as process:
        assert process.stdout.readline() == b"3\n", "CUDA must not work after a fork"
        yield process


@on_card(memory="1000MiB", context="100MiB")
def test_processes_share_the_card_and_a_killed_one_gives_its_memory_back():
    gpu = Device()
    assert gpu.used_bytes() == 0 and gpu.holders() == {}
    assert gpu.allocate(MIB) == 201, "there is no context yet"
    with neighbour(850 * MIB):
        assert gpu.open() == OUT_OF_MEMORY
    assert gpu.open() == 0
    with neighbour(500 * MIB) as other:
        assert gpu.holders() == {os.getpid(): 100 * MIB, other.pid: 600 * MIB}
        assert (gpu.used_bytes(), gpu.free_bytes()) == (700 * MIB, 300 * MIB)
        assert gpu.allocate(300 * MIB + 1) == OUT_OF_MEMORY
        other.send_signal(signal.SIGKILL)
        other.wait()
        assert gpu.allocate(900 * MIB) == 0
    assert gpu.cuda.cuMemFree_v2(gpu.pointer) == 0
    assert gpu.cuda.cuMemFree_v2(gpu.pointer) == 1
    assert gpu.allocate(MIB) == gpu.cuda.cuDevicePrimaryCtxRelease_v2(0) == 0
    assert gpu.used_bytes() == 0 and gpu.holders() == {}


def list_devices():
    cuda, count = ctypes.CDLL("libcuda.so.1"), c_int()
    if cuda.cuInit(0) == 100:
        return
    assert cuda.cuDeviceGetCount(byref(count)) == 0
    gpus = [Device(ordinal) for ordinal in range(count.value)]
    assert gpus[0].open() == 0
    assert [gpu.used_bytes() for gpu in gpus] == [300 * MIB] + [0] * (len(gpus) - 1)
    assert gpus[0].nvml.nvmlDeviceGetCount_v2(byref(count)) == 0 and count.value == 3
    print(*(gpu.uuid for gpu in gpus))


def test_visible_devices_reorder_cuda_but_not_nvml(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with dryrun.Card(count=3) as card:
        uuids = run(card, list_devices).stdout.split()
        assert len(set(uuids)) == 3
        for setting, shown in [("2,0", [2, 0]), (f"{uuids[1]},{uuids[0]}", [1, 0]), ("", [])]:
            seen = run(card, list_devices, CUDA_VISIBLE_DEVICES=setting).stdout.split()
            assert seen == [uuids[index] for index in shown]


@on_card(foreign_pids=True)
def test_nvml_imitates_a_container():
    gpu = Device()
    assert gpu.open() == 0
    [(pid, used)] = gpu.holders().items()
    assert used == 300 * MIB and not Path(f"/proc/{pid}").exists()


@on_card(nvml_denied=True)
def test_nvml_imitates_mig():
    gpu, count = Device(), c_uint(0)
    assert gpu.nvml.nvmlDeviceGetMemoryInfo(gpu.handle, (c_uint64 * 3)()) == 4
    assert gpu.nvml.nvmlDeviceGetComputeRunningProcesses_v3(gpu.handle, byref(count), None) == 4
    assert gpu.nvml.nvmlDeviceGetGraphicsRunningProcesses_v3(gpu.handle, byref(count), None) == 4
    assert gpu.open() == 0 and gpu.free_bytes() == 8 * GIB - 300 * MIB


@on_card(memory="1024GiB")
def test_a_large_card_costs_little_ram():
    gpu = Device()
    assert gpu.open() == gpu.allocate(900 * GIB) == 0
    before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sent, back = os.urandom(MIB), ctypes.create_string_buffer(MIB)
    assert gpu.cuda.cuMemsetD8_v2(gpu.pointer, 1, c_size_t(900 * GIB)) == 0
    for place in range(500):
        at = c_uint64(gpu.pointer.value + place * GIB + 3)
        assert gpu.cuda.cuMemcpyHtoD_v2(at, sent, c_size_t(MIB)) == 0
        assert gpu.cuda.cuMemcpyDtoH_v2(back, at, c_size_t(MIB)) == 0
        assert back.raw == sent
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib < 80 * 1024
    assert dryrun.active() and dryrun.synchronisations() == 1000
    assert gpu.cuda.cuMemsetD8_v2(at, 7, c_size_t(5)) == 0
    assert gpu.cuda.cuMemcpyDtoH_v2(back, at, c_size_t(MIB)) == 0
    assert back.raw == b"\7" * 5 + sent[5:]


def build_library(path, source, *flags):
    compiler = os.environ.get("CXX", "c++")
    arguments = [compiler, "-shared", "-fPIC", "-o", path, "-xc++", "-", "-xnone", *flags]
    subprocess.run(arguments, input=f'extern "C" {{ {source} }}', text=True, check=True)


def use_real_libraries(folder):
    real = ctypes.CDLL(f"{folder}/libcuda.so.1")
    assert real.cuInit(0) == 0 and real.cuFromTheFuture() == NOT_SUPPORTED
    assert not hasattr(real, "cuNotInIt")
    for name in ("lazy", "now"):
        user = ctypes.CDLL(f"{folder}/{name}.so", os.RTLD_LAZY)
        assert user.call() == 16 and user.finds_the_next_library() == 1
    assert Device().nvml.nvmlFromTheFuture() == 3
    function, text = ctypes.CFUNCTYPE(c_int)(), ctypes.c_char_p()
    cuda = ctypes.CDLL("libcuda.so.1")
    assert cuda.cuGetProcAddress_v2(b"cuLookedUp", byref(function), 13000, 0, None) == 0
    assert cuda.cuGetErrorString(function(), byref(text)) == 0
    assert text.value == b"cuLookedUp is not supported on the dry-run GPU"


def test_real_libraries_never_run_even_for_names_nobody_knows(tmp_path):
    traps = [f"void {name}() {{ __builtin_trap(); }}" for name in ("cuInit", "cuFromTheFuture")]
    build_library(tmp_path / "libcuda.so.1", "".join(traps), "-Wl,-soname,libcuda.so.1")
    fft = tmp_path / "libfft.so"
    build_library(fft, "void cufftFromTheFuture() { __builtin_trap(); } void marker() {}")
    user = """
        int cufftFromTheFuture(); void* dlsym(void*, const char*);
        int call() { return cufftFromTheFuture(); }
        int finds_the_next_library() { return dlsym((void*)-1, "marker") != nullptr; }"""
    for name in ("lazy", "now"):
        build_library(tmp_path / f"{name}.so", user, fft, f"-Wl,-z,relro,-z,{name}")
    with dryrun.Card() as card:
        env = card.environ({**os.environ, "LD_LIBRARY_PATH": str(tmp_path)})
        stderr = run(card, use_real_libraries, tmp_path, **env).stderr
    for name in ("cuFromTheFuture", "cufftFromTheFuture", "nvmlFromTheFuture", "cuLookedUp"):
        assert stderr.count(f"vramgov: {name} is not supported") == 1


def test_the_environment_extends_the_users_and_paths_may_hold_spaces(tmp_path, monkeypatch):
    folder = tmp_path / "a b"
    shutil.copytree(dryrun._LIBRARY_FOLDER, folder / "libs")
    monkeypatch.setattr(dryrun, "_LIBRARY_FOLDER", folder / "libs")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/theirs", prepend=":")
    with dryrun.Card(count=3) as card:
        env = card.environ()
        assert env["LD_PRELOAD"].startswith("libm.so.6:") and ":/theirs" in env["LD_LIBRARY_PATH"]
        assert card.environ(env) == env
        assert run(card, list_devices).stdout.count("GPU-") == 3
    assert os.listdir(folder) == ["libs"]
    with pytest.raises(vramgov.Error, match="closed"):
        card.environ()
    late = subprocess.run(python_calling(list_devices), env=env, capture_output=True, text=True)
    assert late.stdout == "" and "closed" in late.stderr


@pytest.mark.parametrize(
    "options",
    [
        *({"memory": bad} for bad in ("8 GiBs", "", -1, 0, 1.5, None, True, "100MiB", 2**70)),
        *({"count": bad} for bad in (0, 17, "2", True)),
        *({"capability": bad} for bad in (86, "8.6", (8,), (8, 10), (8.0, 6))),
        {"context": "-1MiB"},
    ],
    ids=str,
)
def test_bad_input_is_named_and_leaves_nothing(options, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(vramgov.InvalidInput, match=next(iter(options))):
        dryrun.Card(**options)
    assert os.listdir(tmp_path) == []


def ask_for_a_count():
    with dryrun.Card(2**30, context=0):
        assert not dryrun.active() and "torch" not in sys.modules
        dryrun.synchronisations()


def test_the_parent_is_not_on_the_card_and_imports_no_torch():
    done = subprocess.run(python_calling(ask_for_a_count), capture_output=True, text=True)
    assert "Error: synchronisations() counts only on the dry-run GPU" in done.stderr


def end_with_a_backward_pass():
    import torch

    # On one core, torch's autograd thread seldom gets to tidy up before Python ends.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.ones(4, device="cuda", requires_grad=True).sum().backward()


@needs_cuda_torch
def test_a_script_may_end_with_a_backward_pass():
    with dryrun.Card() as card:
        for _ in range(3):
            assert "terminate" not in run(card, end_with_a_backward_pass).stderr


def try_the_unsupported():
    import torch
    import torch.distributed as dist

    def all_reduce():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            dist.all_reduce(matrix)
        finally:
            dist.destroy_process_group()

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            matrix.sin()

    matrix = torch.eye(8).cuda()
    # torch compiles this operator now, and would keep it in its kernel cache.
    matrix.lgamma()
    for named, operation in [
        (r"cusolverDn\w+", lambda: torch.linalg.svd(matrix)),
        (r"cusparse\w+ is not", lambda: torch.eye(8).to_sparse_csr().cuda() @ matrix),
        (r"cudaIpc\w+ is not", lambda: torch.cuda.Event(interprocess=True).ipc_handle()),
        (r"nccl\w+ is not", all_reduce),
        (r"\bcu[A-Z]\w+", lambda: torch.compile(lambda x: x.sin() + 1)(matrix)),
        ("cudaStreamBeginCapture is not", capture),
    ]:
        with pytest.raises(RuntimeError, match=named):
            operation()
        assert (matrix @ matrix).sin().shape == (8, 8)


@needs_cuda_torch
def test_unsupported_calls_fail_by_name_and_leave_the_users_caches_alone(tmp_path):
    folders = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    with dryrun.Card() as card:
        env = card.environ(card.environ() | dict.fromkeys(folders, str(tmp_path)))
        stderr = run(card, try_the_unsupported, **env, TORCHINDUCTOR_COMPILE_THREADS="1").stderr
    for prefix in ("cusolver", "cusparse", "cudaIpc", "nccl", "cudaStreamBegin"):
        assert f"vramgov: {prefix}" in stderr
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


@pytest.mark.parametrize("link", ["12GB/s", " 12 gb / s", "12GBps", "12000MB/s", "12GB", 12e9])
def test_a_link_is_read_as_people_write_it(link):
    with dryrun.Card(link=link) as card:
        assert card.link_bytes_per_second == 12e9


@pytest.mark.parametrize("link", ["fast", "12", 12, "0GB/s", -1, True, float("nan"), ["12GB/s"]])
def test_a_bad_link_is_named(link):
    with pytest.raises(vramgov.InvalidInput, match="link must be a rate"):
        dryrun.Card(link=link)


def test_a_named_card_gives_the_defaults():
    with dryrun.Card("t4") as named, dryrun.Card("80GiB", like="T4") as roomy:
        assert (named.memory_bytes, roomy.memory_bytes) == (14912 * MIB, 80 * GIB)
        assert named.capability == roomy.capability == (7, 5)
        assert named.link_bytes_per_second == roomy.link_bytes_per_second == 12e9
    with pytest.raises(vramgov.InvalidInput, match=r"Did you mean .*RTX 4090"):
        dryrun.Card("RTX 4095")
