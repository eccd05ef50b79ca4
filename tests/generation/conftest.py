from functools import cache

import pytest

import ulna
from tests.generation.make import write_decoder


@pytest.fixture(scope="session")
def load_decoder(tmp_path_factory):
    """Return a function from a style of export to its directory and its `Generator`."""

    @cache
    def load_style(style):
        directory = write_decoder(tmp_path_factory.mktemp("decoder"), style)
        return directory, ulna.Generator(directory, threads=2, cache=False)

    return load_style
