"""Reads class labels from text, JSON and CSV files, and matches them to a model's classes."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Final

from ulna._limits import limits
from ulna.errors import InputError

_SYNSET_LINE: Final = re.compile(r"n\d{8}\s+(.*)")
_INDEXED_LINE: Final = re.compile(r"(\d{1,6})\s*[\s:,;]\s*(.+)")
_INDEX: Final = re.compile(r"(\d{1,6})(?:[.,]0+)?")
"""Spreadsheets and pandas may write an index as a float."""
_MISSING_LABEL: Final = "???"
_BACKGROUND_LABELS: Final = ("background", "dummy", _MISSING_LABEL, "unlabeled", "unlabelled")
_IMAGENET_CLASS_COUNT: Final = 1000

_LABEL_COLUMNS: Final = (
    *("displayname", "classname", "labelname", "categoryname", "name", "names"),
    *("label", "labels", "class", "classes", "category"),
)
"""In order of preference, without case and punctuation."""
_INDEX_COLUMNS: Final = (
    *("index", "idx", "classindex", "classidx", "labelindex", "classid", "labelid", "categoryid"),
    *("id", "label", "class"),
)
_JSON_LABEL_KEYS: Final = (
    *("id2label", "label2id", "label_names"),
    *("labels", "names", "classes", "categories"),
)


def read_labels(path: Path) -> list[str]:
    """Return the label of each class index. The suffix of `path` selects the format."""
    try:
        limits.enforce("memory", path.stat().st_size, f"the size of {path} in bytes")
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise InputError("the file has NUL characters; save it as UTF-8 text")
        if not text.strip():
            raise InputError("the file is empty; it must be UTF-8 text with a label per class")
        match path.suffix.lower():
            case ".json":
                labels = _parse_json(json.loads(text))
            case ".csv" | ".tsv":
                labels = _parse_csv(text)
            case _:
                labels = _parse_lines(text)
        if not any(labels):
            raise InputError("the file has no labels")
    except OSError as error:
        raise InputError(f"cannot read the labels in {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read the labels in {path}: save them as UTF-8") from error
    except (InputError, ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"cannot read the labels in {path}: {error}") from error
    return labels


def match_labels(labels: Sequence[str], class_count: int) -> Sequence[str] | None:
    """Return one label per class, or `None` if `labels` does not fit `class_count` classes.

    Either the model or the list may have an additional background class at index 0.
    """
    for candidate in labels, [label for label in labels if label]:
        if len(candidate) == class_count:
            return candidate
        is_imagenet = min(len(candidate), class_count) == _IMAGENET_CLASS_COUNT
        has_background = len(remove_background(candidate)) < len(candidate)
        if len(candidate) == class_count + 1 and all(candidate) and (has_background or is_imagenet):
            return candidate[1:]
        if len(candidate) == class_count - 1 and is_imagenet and not has_background:
            return ["background", *candidate]
    return None


def remove_background(labels: Sequence[str]) -> Sequence[str]:
    """Drop the first label if it names a background or placeholder class."""
    return labels[1:] if labels and labels[0].strip("_").lower() in _BACKGROUND_LABELS else labels


def _parse_lines(text: str) -> list[str]:
    """Parse one label per line. Lines may all start with a WordNet id or with the class index."""
    lines = [line.strip() for line in text.strip().split("\n")]
    matches = [match for line in lines if (match := _INDEXED_LINE.fullmatch(line))]
    if len(matches) == len(list(filter(None, lines))):
        # Indices may have gaps, but must ascend from 0 or 1, unlike the numbers in "20 km/h".
        indices = [int(match[1]) for match in matches]
        if indices == sorted(set(indices)) and indices[0] <= 1:
            return _order_by_index((match[1], match[2]) for match in matches)
    return [match[1] if (match := _SYNSET_LINE.fullmatch(line)) else line for line in lines]


def _parse_json(document: object) -> list[str]:
    """Parse a list of labels or records, a mapping to or from indices, or a model's config."""
    match document:
        case list() if all(isinstance(item, str) for item in document):
            return document
        case list() if all(isinstance(item, dict) for item in document):
            header = list(document[0])
            rows = [[str(record.get(key, "")) for key in header] for record in document]
            return _parse_table(header, rows)
        case dict():
            for key in _JSON_LABEL_KEYS:
                if isinstance(document.get(key), list | dict):
                    return _parse_json(document[key])
            if all(map(_INDEX.fullmatch, document)):
                return _order_by_index((key, _get_json_label(document, key)) for key in document)
            if sorted(map(str, document.values())) == sorted(map(str, range(len(document)))):
                return _order_by_index((str(index), label) for label, index in document.items())
    raise InputError(
        "the JSON must be a list of labels, a mapping between class indices and labels, "
        "or an object with the key 'id2label'"
    )


def _get_json_label(labels_by_index: Mapping[str, object], index: str) -> str:
    match value := labels_by_index[index]:
        case str(label) | [str(), str(label)]:  # Keras pairs a WordNet id with each label.
            return label
        case int():
            return str(value)
    raise InputError(f"the label of class {index} must be a string, not {value!r}")


def _parse_csv(text: str) -> list[str]:
    """Parse a table with a header, which a title may precede. Without one, parse it as lines."""
    tables = [_find_table(text, delimiter) for delimiter in ",;\t|"]
    if table := max(tables, key=_score_table):
        return _parse_table(table[0], table[1:])
    first_line, *other_lines = text.strip().split("\n")
    if other_lines and all(map(_INDEXED_LINE.fullmatch, other_lines)):
        if not _INDEXED_LINE.fullmatch(first_line):
            raise InputError(f"the header {first_line!r} has no column named 'label' or 'name'")
    return _parse_lines(text)


def _find_table(text: str, delimiter: str) -> list[list[str]]:
    """Return the non-empty rows, starting at the header, or none if there is no header."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in reader]
    header_index = len(rows)
    follows_preamble = True
    for row_index, row in enumerate(rows):
        cells = list(filter(None, row))
        if any(map(_INDEX.fullmatch, cells)):
            break  # The data rows have started.
        if any(_normalize_heading(cell) in _LABEL_COLUMNS for cell in cells):
            if len(cells) > 1:
                header_index = row_index
                break
            if follows_preamble:  # Anywhere else, a single cell such as "name" is a label.
                header_index = min(header_index, row_index)
        follows_preamble = not cells or cells[0].startswith(("#", "sep="))
    return [row for row in rows[header_index:] if any(row)]


def _score_table(rows: Sequence[Sequence[str]]) -> tuple[int, bool]:
    """Rank a delimiter by the width of the header, and then by whether all rows fit the header."""
    width = len(rows[0]) if rows else 0
    return width, all(len(row) <= width for row in rows)


def _parse_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the label column, ordered by the index column if there is one."""
    for row in rows:
        if any(row[len(header) :]):
            raise InputError(f"row {row} has more than {len(header)} cells; quote its label")
    columns = {
        _normalize_heading(heading): [row[index] if index < len(row) else "" for row in rows]
        for index, heading in enumerate(header)
    }
    label_columns = [columns[name] for name in _LABEL_COLUMNS if name in columns]
    if not label_columns:
        raise InputError(f"none of the columns {list(header)} is named 'label' or 'name'")
    labels = min(label_columns, key=lambda column: all(map(_INDEX.fullmatch, column)))
    for name in _INDEX_COLUMNS:
        column = columns.get(name, [])
        if column is not labels and any(map(_INDEX.fullmatch, column)):
            return _order_by_index(zip(column, labels, strict=True))
    return labels


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\s_.#-]", "", heading).lower()


def _order_by_index(indexed_labels: Iterable[tuple[str, str]]) -> list[str]:
    """Build a list from (index, label) pairs, with a placeholder for each missing index."""
    labels: dict[int, str] = {}
    for index_text, label in indexed_labels:
        if not (match := _INDEX.fullmatch(index_text)):
            raise InputError(f"the class index of {label!r} must be an integer, not {index_text!r}")
        index = int(match[1])
        if labels.setdefault(index, label) != label:
            raise InputError(f"class {index} has two labels, {labels[index]!r} and {label!r}")
    return [labels.get(index, _MISSING_LABEL) for index in range(max(labels, default=-1) + 1)]
