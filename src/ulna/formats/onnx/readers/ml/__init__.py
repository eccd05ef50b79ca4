"""Readers for the domain `ai.onnx.ml`, and for the text ops that its exporters use."""

from typing import Final

from ulna.formats.onnx.node_context import ReaderTable
from ulna.formats.onnx.readers.ml import encoders, linear, maps, preprocessing, svm, text, trees

READERS: Final[ReaderTable] = {
    **encoders.READERS,
    **linear.READERS,
    **maps.READERS,
    **preprocessing.READERS,
    **svm.READERS,
    **text.READERS,
    **trees.READERS,
}
