import pytest


@pytest.fixture(params=["kernel", "blocks"])
def engine(request, monkeypatch):
    """Runs a test on the CPU kernel, and on the code that serves other devices."""
    if request.param == "blocks":
        monkeypatch.setattr("leantensor.dispatch.devices._cpu_route", "portable")
        monkeypatch.setattr("leantensor.optim._chunked._BLOCK_ELEMENTS", 48)
    return request.param
