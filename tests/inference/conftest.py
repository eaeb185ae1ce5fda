import pytest
from helpers import wbdetr
from stubs import blob_finder

from wbdetr.workflows import api


@pytest.fixture
def finder():
    return blob_finder()


@pytest.fixture
def predict(monkeypatch):
    """Runs the command on the stub network, into `out`, and gives its exit code."""
    monkeypatch.setattr(api, "load", lambda _, **settings: blob_finder(**settings))
    return lambda *words, output_dir="out", **flags: wbdetr(
        "predict", *words, weights="stub", output_dir=output_dir, **flags
    )
