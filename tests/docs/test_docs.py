"""The documentation's examples run, its links resolve, and its generated page is up to date."""

import ast
import re
import shlex

import numpy as np
import pytest
from PIL import Image

from tests.cli import command
from tests.docs import op_table, pages
from tests.generation.make import write_decoder
from tests.onnx import make
from tests.runtime import sample
from tests.tflite import make as tflite

PRELUDE = """
from pathlib import Path
os.chdir(sys.argv[1])
image = sample.make_image(224, 224)
exec(sys.argv[2])
"""
RUNNABLE_COMMAND_PATTERN = (
    r"^ulna (?:run|inspect|compare|profile|batch|compile|quantize) model\."
    r"(?!.*(?:--ray|gpu))[^#>&\n]*"
)


def parametrize_pages(selected_pages):
    return pytest.mark.parametrize(
        "page", list(selected_pages), ids=lambda page: str(page.relative_to(pages.ROOT))
    )


def extract_commands(page):
    return re.findall(RUNNABLE_COMMAND_PATTERN, page.read_text(encoding="utf-8"), re.M)


@pytest.fixture
def example_directory(tmp_path):
    """A directory with the files that the examples refer to."""
    nodes = [
        make.make_node("Conv", "input weights", "channels"),
        make.make_node("GlobalAveragePool", "channels", "features"),
        make.make_node("Flatten", "features", "scores"),
    ]
    image = sample.make_image(224, 224)
    weights = make.make_constant(np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1))
    case = make.make_model(nodes, {"input": image, "weights": weights}, ["scores"])
    command.save_model(tmp_path, case, "model.onnx")
    pixels = tflite.Input(np.zeros((1, 8, 8, 3), np.uint8), 1 / 255, name="image")
    block = tflite.Subgraph([scores := tflite.make_op("MEAN", pixels, [1, 2])])
    signatures = {"encode": (block, {"image": pixels}, {"scores": scores})}
    (tmp_path / "model.tflite").write_bytes(tflite.make_file(block, signatures=signatures))
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    np.save(tmp_path / "input.npy", image)
    for name in "image.jpg", "photo.jpg", "images/image.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (30, 20), "green").save(tmp_path / name)
    (tmp_path / "smollm2").mkdir()
    write_decoder(tmp_path / "smollm2", "genai")
    return tmp_path


@parametrize_pages(
    page
    for page in pages.ALL_PAGES
    if pages.extract_examples(page)
    and page != pages.CLUSTER_PAGE
    and not pages.has_source_excerpts(page)
)
def test_python_examples_run(page, example_directory):
    source = "\n".join([*pages.extract_examples(page), "print('finished')"])
    assert sample.run_script(PRELUDE, example_directory, source).endswith("finished")


@parametrize_pages(filter(pages.has_source_excerpts, pages.ALL_PAGES))
def test_source_excerpts_parse(page):
    for excerpt in pages.extract_examples(page):
        assert ast.parse(excerpt).body


@parametrize_pages(filter(extract_commands, pages.ALL_PAGES))
def test_commands_run(page, example_directory, monkeypatch):
    monkeypatch.chdir(example_directory)
    for line in extract_commands(page):
        assert command.run_for_text(*shlex.split(line)[1:])


@parametrize_pages(pages.ALL_PAGES)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        target, _, heading = link.partition("#")
        target_path = page.parent / target if target else page
        assert target_path.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(encoding="utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert heading in anchors


def test_op_table_is_up_to_date():
    assert op_table.PAGE.read_text(encoding="utf-8") == op_table.render_page()
