"""Writes tiny decoders and a byte-level tokenizer, in the layouts of real exports."""

import json

import numpy as np
from onnx import helper
from tokenizers import Tokenizer

from tests.onnx.make import (
    make_constant,
    make_dynamic,
    make_graph,
    make_node,
    make_proto,
    make_random_array,
    make_value_info,
)
from tests.onnx.oracle import create_session

SPECIAL_TOKENS = ["<|start|>", "<|end|>"]
START_TOKEN_ID = 256
END_TOKEN_ID = 257
VOCABULARY_SIZE = 258
CONTEXT_LENGTH = 300
HEAD_COUNT = 2
HEAD_SIZE = 16
HIDDEN_SIZE = HEAD_COUNT * HEAD_SIZE
SHORT_CONTEXT_LENGTH = 63
STYLES = (
    "genai",
    "longrope",
    "optimum",
    "no position_ids",
    "sliced positions",
    "merged",
    "no cache",
)
CHAT_TEMPLATE = (
    "{% for message in messages %}\n"
    "{{ bos_token + message.role }}:{{ message.content + eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)
_CACHE_NAMES = "0.key", "0.value"
_PAST_NAMES = [f"past_key_values.{name}" for name in _CACHE_NAMES]
_OUTPUT_NAMES = ["logits", *(f"present.{name}" for name in _CACHE_NAMES)]


def write_decoder(directory, style):
    """Write a decoder of one attention layer with learned positions, and return `directory`."""
    operands = _make_operands()
    output_names = _OUTPUT_NAMES
    if style in ("genai", "longrope"):
        nodes = _make_projections() + _make_group_query_attention()
    else:
        nodes = _make_projections() + _make_standard_attention()
    nodes += [
        make_node("Add", "attended hidden", "residual"),
        make_node("MatMul", "residual head", "scaled_logits"),
        make_node("Mul", "scaled_logits scale", "logits"),
    ]
    if style in ("no position_ids", "no cache"):
        del operands["position_ids"]
        nodes.append(make_node("Unsqueeze", "positions first_axis", "position_ids"))
    if style == "longrope":  # The table of positions depends on the length of the context.
        operands["rope_context_length"] = np.array(1)
        operands["short_length"] = make_constant(SHORT_CONTEXT_LENGTH)
        operands["short_table"] = operands.pop("position_embeddings")
        operands["long_table"] = make_constant(operands["short_table"].value[::-1])
        nodes += [
            make_node("Greater", "rope_context_length short_length", "is_long"),
            make_node("Where", "is_long long_table short_table", "position_embeddings"),
        ]
    if style == "sliced positions":
        del operands["position_ids"]
        operands["all_positions"] = make_constant(np.arange(CONTEXT_LENGTH)[None])
        nodes += [
            make_node("Unsqueeze", "past_length first_axis", "start"),
            make_node("Unsqueeze", "total_length first_axis", "end"),
            make_node("Slice", "all_positions start end second_axis", "position_ids"),
        ]
    if style == "no cache":
        operands |= {name: make_constant(operands[name].value) for name in _PAST_NAMES}
        output_names = ["logits"]
    if style == "merged":
        operands["use_cache_branch"] = np.array([True])
        nodes = [_wrap_in_branches(nodes)]
    name = "decoder_model_merged.onnx" if style == "merged" else "model.onnx"
    outputs = [make_value_info(name, np.float32, None) for name in output_names]
    model = make_proto(nodes, operands, outputs)
    if style == "longrope":
        key = "com.microsoft.genai.original_context_length"
        helper.set_model_props(model, {key: str(SHORT_CONTEXT_LENGTH)})
    (directory / name).write_bytes(model.SerializeToString())
    _write_config(directory, style)
    _write_tokenizer(directory)
    return directory


def generate_with_onnxruntime(directory, prompt, token_count):
    """Return the greedy tokens. Each step computes all positions, from an empty cache."""
    session = create_session(next(directory.glob("*.onnx")))
    token_ids = list(prompt)
    for _ in range(token_count):
        values = {
            "input_ids": np.array([token_ids]),
            "attention_mask": np.ones((1, len(token_ids)), np.int64),
            "position_ids": np.arange(len(token_ids))[None],
            "use_cache_branch": np.array([True]),
            "rope_context_length": np.array(len(token_ids)),
            **dict.fromkeys(_PAST_NAMES, np.zeros((1, HEAD_COUNT, 0, HEAD_SIZE), np.float32)),
        }
        feed = {spec.name: values[spec.name] for spec in session.get_inputs()}
        token_ids.append(int(session.run(["logits"], feed)[0][0, -1].argmax()))
    return token_ids[len(prompt) :]


def _make_operands():
    ids = np.zeros((1, 1), np.int64)
    past = np.zeros((1, HEAD_COUNT, 0, HEAD_SIZE), np.float32)
    constants = {
        "embeddings": make_random_array(VOCABULARY_SIZE, HIDDEN_SIZE),
        "position_embeddings": make_random_array(CONTEXT_LENGTH, HIDDEN_SIZE),
        "qkv_weights": make_random_array(HIDDEN_SIZE, 3 * HIDDEN_SIZE) / np.float32(4),
        "head": make_random_array(HIDDEN_SIZE, VOCABULARY_SIZE),
        "scale": np.float32(HEAD_SIZE**-0.5),
        "lowest": np.finfo(np.float32).min,
        "split_shape": [0, 0, HEAD_COUNT, HEAD_SIZE],
        "merged_shape": [0, 0, HIDDEN_SIZE],
        "first_axis": [0],
        "second_axis": [1],
        "mask_axes": [1, 2],
        "zero": 0,
        "one": 1,
        "two": 2,
    }
    return {
        "input_ids": make_dynamic(ids, "batch", "sequence"),
        "attention_mask": make_dynamic(ids, "batch", "past + sequence"),
        "position_ids": make_dynamic(ids, "batch", "sequence"),
        **dict.fromkeys(_PAST_NAMES, make_dynamic(past, "batch", HEAD_COUNT, "past", "head_size")),
        **{name: make_constant(value) for name, value in constants.items()},
    }


def _make_projections():
    return [
        make_node("Gather", "embeddings input_ids", "token_vectors"),
        make_node("Gather", "position_embeddings position_ids", "position_vectors"),
        make_node("Add", "token_vectors position_vectors", "hidden"),
        make_node("MatMul", "hidden qkv_weights", "qkv"),
        make_node("Split", "qkv", "query key value", axis=2, num_outputs=3),
        make_node("Shape", "attention_mask", "mask_shape"),
        make_node("Gather", "mask_shape one", "total_length"),
    ]


def _make_group_query_attention():
    return [
        make_node("ReduceSum", "attention_mask second_axis", "lengths", keepdims=0),
        make_node("Sub", "lengths one", "last_positions"),
        make_node("Cast", "last_positions", "seqlens_k", to=6),
        make_node("Cast", "total_length", "total_length32", to=6),
        make_node(
            "com.microsoft::GroupQueryAttention",
            f"query key value {' '.join(_PAST_NAMES)} seqlens_k total_length32",
            "attended present.0.key present.0.value",
            num_heads=HEAD_COUNT,
            kv_num_heads=HEAD_COUNT,
        ),
    ]


def _make_standard_attention():
    nodes = []
    for name in "query", "key", "value":
        nodes.append(make_node("Reshape", f"{name} split_shape", f"split_{name}"))
        nodes.append(make_node("Transpose", f"split_{name}", f"{name}_heads", perm=[0, 2, 1, 3]))
    return [
        *nodes,
        make_node("Concat", "past_key_values.0.key key_heads", "present.0.key", axis=2),
        make_node("Concat", "past_key_values.0.value value_heads", "present.0.value", axis=2),
        make_node("Shape", "past_key_values.0.key", "past_shape"),
        make_node("Gather", "past_shape two", "past_length"),
        make_node("Range", "past_length total_length one", "positions"),
        make_node("Range", "zero total_length one", "key_positions"),
        make_node("Unsqueeze", "positions second_axis", "query_positions"),
        make_node("LessOrEqual", "key_positions query_positions", "is_earlier"),
        make_node("Unsqueeze", "attention_mask mask_axes", "expanded_mask"),
        make_node("Cast", "expanded_mask", "is_token", to=9),
        make_node("And", "is_earlier is_token", "is_attended"),
        make_node("Transpose", "present.0.key", "key_columns", perm=[0, 1, 3, 2]),
        make_node("MatMul", "query_heads key_columns", "products"),
        make_node("Mul", "products scale", "scores"),
        make_node("Where", "is_attended scores lowest", "masked_scores"),
        make_node("Softmax", "masked_scores", "weights"),
        make_node("MatMul", "weights present.0.value", "output_heads"),
        make_node("Transpose", "output_heads", "split_output", perm=[0, 2, 1, 3]),
        make_node("Reshape", "split_output merged_shape", "attended"),
    ]


def _wrap_in_branches(nodes):
    """Return an `If` on `use_cache_branch`, both of whose branches run `nodes`."""
    for node in nodes:
        for names in node.input, node.output:
            names[:] = [f"inner_{name}" if name in _OUTPUT_NAMES else name for name in names]
    outputs = [make_value_info(f"inner_{name}", np.float32, None) for name in _OUTPUT_NAMES]
    branch = make_graph(nodes, {}, outputs)
    return helper.make_node(
        "If", ["use_cache_branch"], _OUTPUT_NAMES, then_branch=branch, else_branch=branch
    )


def _write_config(directory, style):
    if style == "genai":
        decoder = {"filename": "model.onnx", "head_size": HEAD_SIZE}
        model = {"context_length": CONTEXT_LENGTH, "eos_token_id": END_TOKEN_ID, "decoder": decoder}
        (directory / "genai_config.json").write_text(json.dumps({"model": model}))
    else:
        config = {
            "max_position_embeddings": CONTEXT_LENGTH,
            "eos_token_id": [END_TOKEN_ID],
            "hidden_size": HIDDEN_SIZE,
            "num_attention_heads": HEAD_COUNT,
        }
        (directory / "config.json").write_text(json.dumps(config))


def _write_tokenizer(directory):
    """The id of each byte is its value."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": START_TOKEN_ID + index, "content": text, "special": True, **flags}
            for index, text in enumerate(SPECIAL_TOKENS)
        ],
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {f"<0x{byte:02X}>": byte for byte in range(256)},
            "merges": [],
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    Tokenizer.from_str(json.dumps(definition)).save(directory / "tokenizer.json")
    start_token, end_token = SPECIAL_TOKENS
    config = {
        "bos_token": start_token,
        "eos_token": {"content": end_token},
        "chat_template": CHAT_TEMPLATE,
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
