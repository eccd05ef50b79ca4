"""The importer of .tflite files.

`model` parses the flatbuffer, `validation` checks that it is supported, and `subgraph` calls one
function of `readers` for each operator. `importer` combines them into a `Source`.
"""

from ulna.formats.tflite.importer import TfliteSource

__all__ = ["TfliteSource"]
