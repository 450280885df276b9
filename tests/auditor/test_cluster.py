"""An audit on the workers of a local Dask cluster."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster

import leantensor as lt
from leantensor.backends.cluster import client as connection
from leantensor.backends.cluster import home
from tests.cli.conftest import command  # noqa: F401
from tests.graph.building import model, node, save_with_external_data, tensor

CASES = Path(__file__).parents[1] / "data" / "audit-cases"


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "dashboard_address": None,
        "host": "127.0.0.1",
    }
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def deep(tmp_path, monkeypatch):
    """A model of many windows."""
    monkeypatch.setattr("leantensor.auditor.checks.replay._WINDOW_NODES", 2)
    rng, nodes = np.random.default_rng(0), []
    for at in range(8):
        nodes += [
            node("MatMul", [f"x{at}", f"w{at}"], [f"p{at}"]),
            node("Tanh", [f"p{at}"], [f"x{at + 1}"]),
        ]
    weights = {f"w{at}": rng.standard_normal((256, 256), np.float32) / 16 for at in range(8)}
    proto = model(nodes, [tensor("x0", ["n", 256])], ["x8"], weights)
    return save_with_external_data(proto, tmp_path / "deep")


def replies(monkeypatch, on_each=lambda *_: None):
    seen, real = [], connection.Cluster._opened

    def opened(self, reply):
        seen.append(reply)
        on_each(len(seen))
        return real(self, reply)

    monkeypatch.setattr(connection.Cluster, "_opened", opened)
    return seen


def test_windows_go_to_both_workers_and_the_weights_once(client, deep, monkeypatch):
    seen, sizes, real = replies(monkeypatch), [], connection.Cluster._begin
    monkeypatch.setattr(
        connection.Cluster, "_begin", lambda *x: sizes.append(len(x[2])) or real(*x)
    )
    assert lt.audit(deep, scheduler=client).to_json() == lt.audit(deep).to_json()
    assert (len({x.address for x in seen}), len(seen) > 16) == (2, True)
    assert max(sizes) < 256 * 256 * 4
    assert set(client.run(lambda: len(home._homes)).values()) == {0}


@pytest.mark.parametrize(("name", "explore"), [("ort_int_div_mul", 3), ("int8_scale_saturates", 0)])
def test_several_sets_give_the_local_report(client, name, explore, tmp_path):
    folder, feeds = CASES / name, dict(np.load(CASES / name / "inputs.npz"))
    sets = [{n: x * k for n, x in feeds.items()} for k in (0, 1, 2, 3)]
    given = {"original": next(folder.glob("original.onnx"), None), "explore": explore}
    far, near = (
        lt.audit(folder / "model.onnx", sets, scheduler=x, **given)
        for x in (client.scheduler.address, None)
    )
    assert far.to_json() == near.to_json()
    assert len(far.write_reproducers(tmp_path)) == len(far.culprits) > 0


def test_unlike_workers_are_named_and_left_out(client, deep, monkeypatch):
    def pretend(real=home.Home.kind):
        home.Home.kind, home.Home.real = lambda *x: real(*x) + " (another)", real

    odd, seen = max(client.nthreads()), replies(monkeypatch)
    client.run(pretend, workers=[odd])
    try:
        (note,) = lt.audit(deep, scheduler=client).notes
    finally:
        client.run(lambda: setattr(home.Home, "kind", home.Home.real), workers=[odd])
    assert f"(another) stayed out ('{odd}')" in note
    assert odd not in {x.address for x in seen}


def test_a_worker_that_dies_blames_no_node(client, deep, monkeypatch):
    victim, lock = min(client.run(os.getpid).values()), threading.Lock()
    replies(
        monkeypatch,
        lambda count: count > 4 and lock.acquire(False) and os.kill(victim, signal.SIGKILL),
    )
    assert lt.audit(deep, scheduler=client).to_json() == lt.audit(deep).to_json()
    assert lock.locked()


def test_trouble_is_one_line(deep, command, monkeypatch):  # noqa: F811
    status, out, (line,) = command("audit", deep, "--scheduler", "nonsense://x")
    assert (status, out, "scheduler is 'nonsense://x'" in line) == (2, [], True)
    with pytest.raises(TypeError, match="scheduler is 8786"):
        lt.audit(deep, scheduler=8786)
    with pytest.raises(ValueError, match="no function"):
        lt.audit(deep, scheduler="x", backend=lambda *_: {})
