"""A neighbour that takes every byte of the card that comes free, in a tight loop."""

import contextlib
import ctypes
import select
import subprocess
import sys


@contextlib.contextmanager
def greedy_neighbour():
    """Gives `ask`. Each answer is what it holds: "grab" starts it and waits until the card is full,
    "count" waits for that too, and "drop" gives everything back."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], **pipes) as process:

        def ask(word):
            print(word, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        ask("drop")
        yield ask


def serve():
    cuda, context, blocks = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), {}
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0

    def take(size):
        address = ctypes.c_uint64()
        taken = cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        if taken:
            blocks[address.value] = size
        return taken

    while word := sys.stdin.readline().strip():
        while word == "drop" and blocks:
            cuda.cuMemFree_v2(ctypes.c_uint64(blocks.popitem()[0]))
        for power in range(36, 20, -1):
            while word != "drop" and take(1 << power):
                pass
        print(sum(blocks.values()), flush=True)
        while word != "drop" and not select.select([sys.stdin], [], [], 0)[0]:
            take(2 << 20)


if __name__ == "__main__":
    serve()
