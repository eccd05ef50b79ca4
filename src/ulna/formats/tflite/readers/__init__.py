"""The reader of each operator, by the operator's name in the schema or its custom code."""

from collections.abc import Mapping
from typing import Final

from ulna.formats.tflite.context import OpRegistry, Reader
from ulna.formats.tflite.readers import (
    arithmetic,
    audio,
    control,
    detection,
    image,
    indexing,
    linear,
    mediapipe,
    movement,
    recurrent,
    reduction,
    scatter,
    shapes,
    space_transforms,
    spectral,
)
from ulna.formats.tflite.readers.custom import read_user_defined_op

READERS: Final[Mapping[str, Reader]] = {
    **arithmetic.READERS,
    **audio.READERS,
    **control.READERS,
    **detection.READERS,
    **image.READERS,
    **indexing.READERS,
    **linear.READERS,
    **mediapipe.READERS,
    **movement.READERS,
    **recurrent.READERS,
    **reduction.READERS,
    **scatter.READERS,
    **shapes.READERS,
    **space_transforms.READERS,
    **spectral.READERS,
}
REGISTRY: Final = OpRegistry(READERS, custom_reader=read_user_defined_op)
