"""Ops on strings."""

from typing import Final

from ulna.formats.onnx.attributes import get_literal_choices
from ulna.formats.onnx.node_context import NodeContext, ReaderTable
from ulna.formats.onnx.readers.elementwise import make_elementwise_reader
from ulna.ir.nodes import Node
from ulna.ops.strings import CaseChange, RegexFullMatch, StringConcat, StringNormalizer, StringSplit


def read_string_normalizer(context: NodeContext) -> list[Node]:
    op = StringNormalizer(
        context.get_choice("case_change_action", "NONE", get_literal_choices(CaseChange)),
        tuple(context.get_strings("stopwords")),
        context.get_bool("is_case_sensitive"),
        context.get_string("locale", "en_US"),
    )
    return context.fold_results(op(context.get_input(0)))


def read_regex_full_match(context: NodeContext) -> Node:
    return RegexFullMatch(context.get_string("pattern"))(context.get_input(0))


def read_string_split(context: NodeContext) -> list[Node]:
    op = StringSplit(context.get_string("delimiter", ""), context.get_int("maxsplit", -1))
    return context.fold_results(op(context.get_input(0)))


READERS: Final[ReaderTable] = {
    "RegexFullMatch": read_regex_full_match,
    "StringConcat": make_elementwise_reader(StringConcat()),
    "StringNormalizer": read_string_normalizer,
    "StringSplit": read_string_split,
}
