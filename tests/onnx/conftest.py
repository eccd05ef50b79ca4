import pytest

from tests.onnx.oracle import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
