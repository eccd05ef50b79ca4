"""Label files in text, JSON and CSV."""

import pytest

import ulna
from ulna.tools.io import labels


@pytest.mark.parametrize(
    "content",
    [
        "cat\nsea lion, seal\ncaf\xe9\n",
        "\ufeffcat\r\nsea lion, seal\r\ncaf\xe9",
        "cat\rsea lion, seal\rcaf\xe9\r",
        "\n cat \n\nsea lion, seal\t\ncaf\xe9\n\n\n",
        "n02123045 cat\nn02077923 sea lion, seal\nn07920052 caf\xe9\n",
        "0  cat\n1  sea lion, seal\n2  caf\xe9\n",
        "0:cat\n1:sea lion, seal\n2:caf\xe9\n",
        "1 cat\n2 sea lion, seal\n3 caf\xe9\n",
        "__background__\ncat\nsea lion, seal\ncaf\xe9\n",
    ],
)
def test_text_label_formats(tmp_path, content):
    (tmp_path / "labels.txt").write_bytes(content.encode())
    names = labels.match_labels(labels.read_labels(tmp_path / "labels.txt"), 3)
    assert names == ["cat", "sea lion, seal", "caf\xe9"]


def test_leading_numbers_are_indices_only_if_ascending_from_zero(tmp_path):
    for content, expected in [
        ("0 a\n2 c", ["a", "???", "c"]),
        ("20 km/h\n30 km/h", None),
        ("0\n1", None),
    ]:
        (tmp_path / "labels.txt").write_text(content)
        assert labels.read_labels(tmp_path / "labels.txt") == (expected or content.split("\n"))


def test_label_count_may_differ_only_by_background_class():
    names = [f"class {index}" for index in range(1000)]
    assert labels.match_labels(names, 1001) == ["background", *names]
    assert labels.match_labels(["background", *names], 1000) == names
    assert labels.match_labels(["background", *names[:-1]], 1001) is None
    assert labels.match_labels(names[:10], 9) is labels.match_labels(names[:10], 11) is None


@pytest.mark.parametrize("content", [b"", b"\n", "cat".encode("utf-16"), "cat".encode("utf-16-le")])
def test_non_utf8_labels_are_rejected(tmp_path, content):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(ulna.InputError, match="UTF-8"):
        labels.read_labels(tmp_path / "labels.txt")


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".json", '["cat", "seal, gray"]'),
        (".json", '{"model_type": "vit", "id2label": {"1": "seal, gray", "0": "cat"}}'),
        (".json", '{"0": ["n02123045", "cat"], "1": ["n02077923", "seal, gray"]}'),
        (".json", '{"seal, gray": 1, "cat": 0}'),
        (".json", '{"categories": [{"id": 2, "name": "seal, gray"}, {"id": 1, "name": "cat"}]}'),
        (".csv", 'index,mid,display_name\n0,/m/01,cat\n1,/m/02,"seal, gray"\n'),
        (".csv", "\ufeffClasses;\r\n\r\nClass ID;Class Name\r\n1;seal, gray\r\n0;cat\r\n;\r\n"),
        (".csv", ',label\n0,cat\n1,"seal, gray"\n'),
        (".csv", 'name\ncat\n"seal, gray"\n'),
        (".csv", "Animals\n\nlabel\ncat\nseal, gray\n"),
        (".csv", '# Exported today\nlabel\ncat\n"seal, gray"\n'),
        (".csv", "0,cat\n1,seal, gray\n"),
        (".csv", "cat\nseal, gray\n"),
        (".tsv", "class\tlabel\nseal, gray\t1\ncat\t0\n"),
    ],
)
def test_structured_label_formats(tmp_path, suffix, content):
    path = tmp_path / f"labels{suffix}"
    path.write_bytes(content.encode())
    assert labels.match_labels(labels.read_labels(path), 2) == ["cat", "seal, gray"]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".json", '{"model_type": "vit"}', "id2label"),
        (".json", '["cat",', "line 1"),
        (".json", "[]", "no labels"),
        (".json", '{"0": null}', "must be a string"),
        (".csv", "id,name\n0,cat\n0,dog\n", "class 0 has two labels"),
        (".csv", "id,name\n0,cat\n?,dog\n", "must be an integer"),
        (".csv", "id,name\n0,seal, gray\n", "quote its label"),
        (".csv", "nr,animal\n0,cat\n1,dog\n", "no column named"),
    ],
)
def test_invalid_labels_are_rejected(tmp_path, suffix, content, message):
    path = tmp_path / f"labels{suffix}"
    path.write_text(content)
    with pytest.raises(ulna.InputError, match=message):
        labels.read_labels(path)
