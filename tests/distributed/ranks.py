"""Worker processes, joined by Gloo over loopback, that run scenarios by name."""

import datetime
import importlib
import multiprocessing
import os
import sys
import traceback

import pytest

# Generous, because a rank may be compiling kernels while the other waits.
TIMEOUT = datetime.timedelta(seconds=240)
# Importing these takes longer than the scenarios do, so one process does it for all ranks.
PRELOADED = ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]


def _serve(module, rank, count, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    import torch

    scenarios = importlib.import_module(f"tests.distributed.{module}")
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=count, timeout=TIMEOUT
    )
    while True:
        name, options = connection.recv()
        try:
            getattr(scenarios, name)(rank, **options)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")
        else:
            connection.send(None)


class Ranks:
    def __init__(self, folders, count=2, module="scenarios"):
        self.count, self.module = count, module
        self.folders, self.processes, self.connections = folders, [], []

    def run(self, name, **options):
        if not self.processes:
            self._start()
        try:
            for connection in self.connections:
                connection.send((name, options))
            waiting = list(self.connections)
            while waiting:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT.total_seconds())
                assert ready, f"{name} timed out"
                waiting.remove(ready[0])
                if failure := ready[0].recv():
                    pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()  # the other rank may be left inside a collective
            raise

    def _start(self):
        context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        store = (self.folders.mktemp("ranks") / "store").as_uri()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            given = (self.module, rank, self.count, store, theirs)
            process = context.Process(target=_serve, args=given, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []
