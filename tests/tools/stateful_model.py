"""A TFLite model that has a resource variable."""

import numpy as np

import ulna
from tests.tflite import make


def load_accumulator_model():
    """Each inference adds its input to an accumulator, and returns the negated accumulator."""

    def make_handle():
        return make.make_op(
            "VAR_HANDLE", out=make.Tensor("RESOURCE"), container="", sharedName="accumulator"
        )

    def read_variable():
        return make.make_op("READ_VARIABLE", make_handle(), out=make.Tensor(np.float32, shape=(1,)))

    zero = np.zeros(1, np.float32)
    reset = make.make_op("ASSIGN_VARIABLE", make_handle(), zero, out=[])
    initialize = make.make_op(
        "CALL_ONCE", out=[], initSubgraphIndex=make.Subgraph([], effects=[reset])
    )
    accumulated = make.make_op("ADD", read_variable(), make.Input(zero, name="x"))
    update = make.make_op("ASSIGN_VARIABLE", make_handle(), accumulated, out=[])
    output = make.make_op("NEG", read_variable())
    return ulna.load(make.make_file(make.Subgraph([output], effects=(initialize, update))))
