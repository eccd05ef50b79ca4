"""Compares text generation with llama.cpp and onnxruntime-genai.

    python -m benchmarks.generation speed DIRECTORY --gguf FILE [--threads 1] [--context 256]
    python -m benchmarks.generation perplexity DIRECTORY TEXT_FILE
    python -m benchmarks.generation startup DIRECTORY

DIRECTORY comes from `python -m onnxruntime_genai.models.builder -p int4 -e cpu`. FILE is the same
model from `llama-quantize --pure FILE Q4_0`. `speed` needs onnxruntime-genai and llama-cpp-python,
which must be built for the host.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import ulna
from benchmarks.measure_costs import UNCACHED_BYTES, measure_rate
from ulna.backends.cpu.targets.registry import select_host_target
from ulna.codegen.llvm.builder import IRBuilder
from ulna.codegen.llvm.values import Pointer, Value
from ulna.generation.config import read_config
from ulna.generation.tokenizer import TextTokenizer
from ulna.ir.types import FLOAT32
from ulna.platform.memory import CACHE_LINE_BYTES

DECODE_TOKEN_COUNT = 32
PERPLEXITY_WINDOW = 512
STREAM_COUNT = 4
SPIN_SECONDS = 0.1
"""The pause between engines, in which the previous one's workers stop spinning."""
STARTUP_SCRIPT = """
import sys, time
import ulna
generator = ulna.Generator(sys.argv[1])
fragments = generator.generate_text("Once upon a time", max_new_tokens=64, stop_token_ids=())
next(fragments)
print(time.time())
list(fragments)
with open("/proc/self/status") as status:
    print(*(line.split()[1] for line in status if line.startswith(("VmHWM", "VmRSS"))))
"""

type TokenStream = Callable[[list[int]], Iterator[int]]
"""Yields the greedy tokens after a prompt."""


def load_ulna(arguments: argparse.Namespace) -> TokenStream:
    generator = ulna.Generator(arguments.directory, threads=arguments.threads)
    return partial(generator.generate_tokens, stop_token_ids=())


def load_llama_cpp(arguments: argparse.Namespace) -> TokenStream:
    from llama_cpp import Llama, llama_get_logits_ith

    model = Llama(
        str(arguments.gguf),
        n_ctx=arguments.context + 2 * DECODE_TOKEN_COUNT,
        n_threads=arguments.threads,
        n_threads_batch=arguments.threads,
        flash_attn=arguments.flash_attention,
        verbose=False,
    )

    def stream_tokens(token_ids: list[int]) -> Iterator[int]:
        model.reset()
        while True:
            model.eval(token_ids)
            logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
            token_ids = [int(logits.argmax())]
            yield token_ids[0]

    return stream_tokens


def load_genai(arguments: argparse.Namespace) -> TokenStream:
    import onnxruntime_genai as genai

    config = genai.Config(str(arguments.directory))
    session_options = {"intra_op_num_threads": arguments.threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session_options}}}))
    model = genai.Model(config)

    def stream_tokens(token_ids: list[int]) -> Iterator[int]:
        length = len(token_ids) + 2 * DECODE_TOKEN_COUNT
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=length, min_length=length)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(token_ids)
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return stream_tokens


def measure_rates(stream_tokens: TokenStream, prompt: list[int]) -> tuple[float, float]:
    """Return the tokens per second of the prefill and of the decoding that follows it."""
    time.sleep(SPIN_SECONDS)
    times = [time.perf_counter()]
    times += (time.perf_counter() for _ in islice(stream_tokens(prompt), 1 + DECODE_TOKEN_COUNT))
    return len(prompt) / (times[1] - times[0]), DECODE_TOKEN_COUNT / (times[-1] - times[1])


def emit_stream_reads(builder: IRBuilder, buffer: Pointer, iteration_count: Value) -> int:
    """Read `STREAM_COUNT` sequential streams, which is faster than one. Return the byte count."""
    stream_bytes = UNCACHED_BYTES // STREAM_COUNT - 5 * CACHE_LINE_BYTES  # Avoids set conflicts.
    prototype = builder.make_constant(0, FLOAT32, builder.lane_count)
    for _ in builder.emit_for(0, iteration_count):
        for offset in builder.emit_for(0, stream_bytes, CACHE_LINE_BYTES):
            for stream in range(STREAM_COUNT):
                (buffer + offset + stream * stream_bytes).load_volatile(prototype)
    return STREAM_COUNT * stream_bytes


def measure_bandwidth(thread_count: int) -> float:
    """Return the bytes per second of `thread_count` threads that read from memory."""
    measure = partial(measure_rate, select_host_target(), emit_stream_reads)
    with ThreadPoolExecutor(thread_count) as pool:
        return sum(pool.map(measure, [UNCACHED_BYTES] * thread_count))


def count_weight_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob("*.onnx*"))


def report_speed(arguments: argparse.Namespace) -> None:
    loaders = {"ulna": load_ulna, "llama.cpp": load_llama_cpp, "genai": load_genai}
    engines = {name: loaders[name](arguments) for name in arguments.engines.split(",")}
    random = np.random.default_rng(0)
    for stream_tokens in engines.values():
        measure_rates(stream_tokens, [1, 2])
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
    for round_index in range(arguments.rounds):
        # A new first token keeps the engines from reusing a prefix.
        prompt = [10 + round_index, *random.integers(10, 250, arguments.context - 1).tolist()]
        for name, stream_tokens in engines.items():
            rates[name].append(measure_rates(stream_tokens, prompt))

    bandwidth = measure_bandwidth(arguments.threads)
    weight_bytes = count_weight_bytes(arguments.directory)
    print(f"{arguments.threads} threads, context {arguments.context}, {bandwidth / 1e9:.1f} GB/s")
    print(f"{'engine':<12}{'prefill/s':>10}{'decode/s':>10}{'ONNX bytes x decode / bandwidth':>34}")
    for name, rounds in rates.items():
        prefill_rate, decode_rate = map(statistics.median, zip(*rounds, strict=True))
        share = decode_rate * weight_bytes / bandwidth
        print(f"{name:<12}{prefill_rate:>10.0f}{decode_rate:>10.1f}{share:>34.0%}")


def report_perplexity(arguments: argparse.Namespace) -> None:
    import onnxruntime

    config = read_config(arguments.directory)
    token_ids = TextTokenizer(config.directory).encode_text(arguments.text_file.read_text())
    starts = range(0, len(token_ids) - 1, PERPLEXITY_WINDOW)
    windows = [np.array(token_ids[start : start + PERPLEXITY_WINDOW + 1]) for start in starts]
    model = ulna.load(config.model_path)
    session = onnxruntime.InferenceSession(config.model_path)
    empty_cache = np.zeros((1, config.key_head_count, 0, config.head_size), np.float32)
    engines = {
        "ulna": lambda feed: model.run(feed)["logits"],
        "onnxruntime": lambda feed: session.run(["logits"], feed)[0],
    }
    for name, compute_logits in engines.items():
        loss = 0.0
        for window in windows:
            values = {
                "input_ids": window[None, :-1],
                "attention_mask": np.ones_like(window[None, :-1]),
                "position_ids": np.arange(len(window) - 1)[None],
            }
            feed = {spec.name: values.get(spec.name, empty_cache) for spec in model.inputs}
            (logits,) = compute_logits(feed)
            logits -= logits.max(1, keepdims=True)
            target_logits = logits[np.arange(len(logits)), window[1:]]
            loss += float(np.sum(np.log(np.exp(logits).sum(1)) - target_logits))
        print(f"{name:<12}{np.exp(loss / (len(token_ids) - 1)):.3f} over {len(token_ids)} tokens")


def report_startup(arguments: argparse.Namespace) -> None:
    print(f"weights: {count_weight_bytes(arguments.directory) >> 20} MiB")
    for index in range(4):  # The first process fills the disk cache, if necessary.
        start_time = time.time()
        command = [sys.executable, "-c", STARTUP_SCRIPT, arguments.directory]
        first_token_time, peak_kib, final_kib = subprocess.check_output(command).split()
        print(
            f"process {index}: first token after {float(first_token_time) - start_time:.2f} s,"
            f" {int(final_kib) >> 10} MiB resident, {int(peak_kib) >> 10} MiB at the peak"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    reports = {"speed": report_speed, "perplexity": report_perplexity, "startup": report_startup}
    parsers = {name: commands.add_parser(name) for name in reports}
    for name, report in reports.items():
        parsers[name].add_argument("directory", type=Path)
        parsers[name].set_defaults(report=report)
    parsers["speed"].add_argument("--gguf", type=Path)
    parsers["speed"].add_argument("--flash-attention", action="store_true", help="In llama.cpp.")
    parsers["speed"].add_argument("--engines", default="ulna,llama.cpp,genai")
    parsers["speed"].add_argument("--threads", type=int, default=1)
    parsers["speed"].add_argument("--context", type=int, default=256)
    parsers["speed"].add_argument("--rounds", type=int, default=5)
    parsers["perplexity"].add_argument("text_file", type=Path)
    arguments = parser.parse_args()
    arguments.report(arguments)


if __name__ == "__main__":
    main()
