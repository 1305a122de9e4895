"""Processes that play the ranks of a test, over gloo on loopback. They are started once, since
importing torch takes longer than most tests."""

import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection, wait

import pytest

_GRACE_SECONDS = 5  # for the other ranks to report, once one has failed


class RankPool:
    def __init__(self, environment):
        self._environment = {**environment, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self._processes, self._connections = [], []

    def run(self, size, function, *args, backend="gloo", **kwargs):
        """Calls a module's function on each rank of a new process group."""
        while len(self._processes) < size:
            self._start()
        with tempfile.TemporaryDirectory() as folder:
            for rank, connection in enumerate(self._connections[:size]):
                group = backend, f"file://{folder}/store", rank, size
                connection.send((group, function.__module__, function.__name__, args, kwargs))
            try:
                if failures := self._collect(self._connections[:size]):
                    pytest.fail("\n".join(failures), pytrace=False)
            except BaseException:  # also a timeout
                self.close()
                raise

    def close(self):
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.kill()
            process.wait()
            connection.close()
        self._processes, self._connections = [], []

    def _start(self):
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-X", "faulthandler", "-m", __name__, str(theirs.fileno())]
            process = subprocess.Popen(command, env=self._environment, pass_fds=[theirs.fileno()])
        self._processes.append(process)
        self._connections.append(ours)

    def _collect(self, running):
        failures = []
        while running and (ready := wait(running, _GRACE_SECONDS if failures else None)):
            for connection in ready:
                running.remove(connection)
                try:
                    failure = connection.recv()
                except (EOFError, ConnectionError):
                    failure = "The process has ended."
                if failure:
                    failures.append(f"On rank {self._connections.index(connection)}: {failure}")
        return failures


def exhaustive(case):
    return pytest.param(case, marks=pytest.mark.exhaustive)


def on_ranks(*cases):
    """Runs a test's body on every rank. A case is an engine's name, which the body gets as
    `engine`, and after a hyphen the number of ranks if that is not two."""

    def decorate(body):
        @functools.wraps(body)
        def test(rank_pool, engine, **arguments):
            name, _, size = engine.partition("-")
            rank_pool.run(int(size or 2), body, name, **arguments)

        signature = inspect.signature(body)
        pool = inspect.Parameter("rank_pool", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = signature.replace(parameters=[pool, *signature.parameters.values()])
        return pytest.mark.cpu_only(pytest.mark.parametrize("engine", cases)(test))

    return decorate


def _serve(connection):
    gc.disable()  # during the imports
    modules = 0
    import torch
    import torch.distributed as dist

    from vramgov._distributed import reducer, watchdog

    reducer._BUCKET_BYTES = 8 << 10  # so that some are under way when a failure comes
    watchdog._POLL_SECONDS = 0.1
    while True:
        (backend, address, rank, size), module, name, args, kwargs = connection.recv()
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            gc.enable()
            gc.collect()
            if len(sys.modules) > modules + 20:
                modules = len(sys.modules)
                gc.freeze()  # as tests/conftest.py does
            torch.manual_seed(0)
            dist.init_process_group(backend, address, rank=rank, world_size=size)
            finished = dist.new_group(backend="gloo")  # which no failed collective has ruined
            function(*args, **kwargs)
            dist.barrier(finished)
            dist.destroy_process_group()
            connection.send("")
        except BaseException:
            connection.send(traceback.format_exc())


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
