"""The ONNX importer.

`source` parses a file, and `importer` converts its graph node by node. A node goes to its function
in `readers`; otherwise `functions` expands it; otherwise, if its op is in an allowlist,
`reference_op` runs it in the onnx package's evaluator. If a reader needs a value that depends on
the input data, `runtime_import` postpones the reader to run time.
"""

from ulna.formats.onnx.source import OnnxSource

__all__ = ["OnnxSource"]
