"""`ULNA_GPU` selects the API once per process. Run these tests with `vulkan`, and with `gles`."""

import os

import pytest

from tests import data
from ulna import BackendError
from ulna.backends.gpu import adapters

if os.environ.get("ULNA_GPU") == "gles":
    # Mesa would otherwise provide desktop OpenGL, whose limits are far higher.
    os.environ.setdefault("MESA_GL_VERSION_OVERRIDE", "3.1")
    os.environ.setdefault("MESA_GLES_VERSION_OVERRIDE", "3.1")


@pytest.fixture(autouse=True)
def adapter():
    try:
        return adapters()[0]
    except BackendError as error:
        return data.require(None, str(error))
