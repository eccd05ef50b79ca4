"""Op definitions: the attributes, the shape inference and the NumPy semantics of each op."""
