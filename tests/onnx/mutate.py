"""Mutates a serialized model, by flipping bits or by changing protobuf fields."""

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from onnx import numpy_helper

INTEGERS = [0, 1, -1, 2, 3, -2, 7, 65, -1000, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan")]


def mutate_bytes(content, random):
    mutant = bytearray(content)
    for _ in range(random.choice([1, 1, 4])):
        mutant[random.randrange(len(mutant))] ^= 1 << random.randrange(8)
    return bytes(mutant)


def mutate_fields(content, random):
    model = onnx.ModelProto.FromString(content)
    for _ in range(random.randint(1, 2)):
        fields = list(_walk_fields(model))
        names = [
            getattr(message, field.name)
            for message, field in fields
            if field.name in ("name", "op_type")
        ]
        message, field = random.choice(fields)
        try:
            _mutate_field(message, field, random, names)
        except ValueError, TypeError, LookupError, OverflowError:
            message.ClearField(field.name)  # The field cannot hold the new value.
    return model.SerializeToString()


def _walk_fields(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _walk_fields(child)


def _mutate_field(message, field, random, names):
    value = getattr(message, field.name)
    if field.name == "raw_data":
        array = numpy_helper.to_array(message).copy()
        element = random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)
        with np.errstate(all="ignore"):
            array.flat[random.randrange(array.size)] = element
        message.raw_data = array.tobytes()
    elif field.is_repeated:
        index = random.randrange(len(value))
        action = random.randrange(4)
        if action == 0:
            del value[index]
        elif action == 1 or field.message_type:
            value.append(value[index])
        else:
            value[index] = _draw_value(field, random, names)
    elif field.message_type:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, _draw_value(field, random, names))


def _draw_value(field, random, names):
    if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
        name = random.choice(["", *names])
        return name if field.type == FieldDescriptor.TYPE_STRING else name.encode()
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        return random.choice(FLOATS)
    return random.choice(INTEGERS) if random.random() < 0.7 else random.randrange(30)
