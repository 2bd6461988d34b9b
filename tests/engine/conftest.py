import pytest

from allaprima.engine.data import decode
from allaprima.engine.data.decode import is_dali_available


@pytest.fixture(
    params=[
        "pillow",
        # A DALI failure falls back to Pillow with a warning, which must fail the test.
        pytest.param("dali", marks=pytest.mark.filterwarnings("error:DALI failed")),
    ]
)
def loader(request, monkeypatch):
    """The loader's name. DALI decodes only JPEG, so its cases fail unless its pipeline was used."""
    if request.param == "dali" and not is_dali_available():
        pytest.skip("needs DALI")
    calls, define_pipeline = [], decode.define_pipeline
    monkeypatch.setattr(decode, "define_pipeline", lambda *args: calls.append(args) or define_pipeline(*args))
    yield request.param
    assert bool(calls) == (request.param == "dali")
