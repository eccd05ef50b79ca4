"""Times attention alone, at the shapes of real models, against ONNX Runtime's fused ops.

    python -m benchmarks.attention

An encoder case reports GMAC/s. A decode case updates a donated cache in place, and reports the
rate at which it reads the caches of all its layers, which together exceed the last-level cache.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime
from onnx import NodeProto, ValueInfoProto, helper

import ulna
from ulna.backends.protocol import DonatedArray
from ulna.platform.memory import allocate_aligned

ENCODER_SHAPES = {
    "bert-base, 16 tokens": (1, 16, 12, 64),
    "bert-base, 512 tokens": (1, 512, 12, 64),
    "e5-small, batch 32": (32, 64, 12, 32),
    "vit-base": (1, 197, 12, 64),
    "whisper-base": (1, 1500, 8, 64),
    "detr": (1, 300, 8, 32),
}
"""The batch, the length, the head count and the head size."""
DECODE_SHAPES = {
    "smollm2-135m, context 256": (256, 9, 3, 64),
    "smollm2-135m, context 4096": (4096, 9, 3, 64),
    "group of 6, context 4096": (4096, 12, 2, 128),
}
"""The context length, the head count, the key head count and the head size."""
DECODE_LAYER_COUNT = 30
ROUND_COUNT = 7
ROUND_SECONDS = 0.03


def make_model(nodes: Sequence[NodeProto], feed: dict[str, np.ndarray]) -> bytes:
    """Return a model of `nodes` that has the inputs `feed`, and returns all their results."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    outputs = [ValueInfoProto(name=name) for node in nodes for name in node.output]
    graph = helper.make_graph(nodes, "attention", inputs, outputs)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def measure_interleaved(functions: Sequence[Callable[[], object]]) -> list[float]:
    """Return the median seconds per call of each of `functions`."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(ROUND_COUNT):
        for function, durations in zip(functions, samples, strict=True):
            round_end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < round_end:
                function()
                durations.append(time.perf_counter() - start)
    return [statistics.median(durations) for durations in samples]


def time_encoder(name: str, shape: tuple[int, int, int, int]) -> None:
    batch, length, head_count, head_size = shape
    generator = np.random.default_rng(0)
    feed = {
        operand: generator.standard_normal((batch, length, head_count * head_size), np.float32)
        for operand in ("query", "key", "value")
    }
    node = helper.make_node(
        "MultiHeadAttention", list(feed), ["y"], domain="com.microsoft", num_heads=head_count
    )
    content = make_model([node], feed)
    model = ulna.load(content, threads=1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options)
    np.testing.assert_allclose(model.run(feed)["y"], session.run(None, feed)[0], atol=1e-4)
    seconds, peer_seconds = measure_interleaved(
        [lambda: model.run(feed), lambda: session.run(None, feed)]
    )
    mac_count = 2 * batch * head_count * length**2 * head_size
    print(
        f"{name}: {seconds * 1e3:.3f} ms, {mac_count / seconds / 1e9:.1f} GMAC/s,"
        f" {peer_seconds / seconds:.2f} times as fast as ONNX Runtime"
    )


def copy_to_donated_array(array: np.ndarray) -> DonatedArray:
    copy = allocate_aligned(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy.view(DonatedArray)


def time_decode(name: str, shape: tuple[int, int, int, int]) -> None:
    length, head_count, key_head_count, head_size = shape
    generator = np.random.default_rng(0)
    packed_size = (head_count + 2 * key_head_count) * head_size
    feed = {
        "packed": generator.standard_normal((1, 1, packed_size), np.float32),
        "last_index": np.array([length - 1], np.int32),
    }
    cache = generator.standard_normal((1, key_head_count, length, head_size), np.float32)
    nodes = [helper.make_node("Constant", [], ["total"], value_int=length)]
    for layer in range(DECODE_LAYER_COUNT):
        pasts = [f"past_key_{layer}", f"past_value_{layer}"]
        feed |= {past: copy_to_donated_array(cache) for past in pasts}
        node = helper.make_node(
            "GroupQueryAttention",
            ["packed", "", "", *pasts, "last_index", "total"],
            [f"y_{layer}", f"present_key_{layer}", f"present_value_{layer}"],
            domain="com.microsoft",
            num_heads=head_count,
            kv_num_heads=key_head_count,
        )
        nodes.append(node)
    engine = ulna.load(make_model(nodes, feed), threads=1).engine
    (seconds,) = measure_interleaved([lambda: engine.run(*feed.values())])
    byte_count = 2 * DECODE_LAYER_COUNT * cache.nbytes
    print(f"{name}: {seconds * 1e3:.3f} ms, {byte_count / seconds / 1e9:.1f} GB/s")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, shape in ENCODER_SHAPES.items():
        time_encoder(name, shape)
    for name, shape in DECODE_SHAPES.items():
        time_decode(name, shape)


if __name__ == "__main__":
    main()
