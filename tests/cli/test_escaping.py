"""Layer names are escaped in every output format."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from tests.cli.command import MARKUP_NAMES, make_conv_chain, run_for_text, save_model

ESCAPED_NAMES = [*MARKUP_NAMES[:3], r"\x1b[2J\x07\u202e\n"]


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path, make_conv_chain(MARKUP_NAMES), "<i>&.onnx")


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


class ParsedPage(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("command", [["inspect", "--memory"], ["profile", "--runs=1"], ["compare"]])
def test_names_are_escaped_in_terminal(model, command):
    stdout = run_for_text(*command, model)
    assert all(name in stdout for name in ESCAPED_NAMES)
    assert stdout.replace("\n", "").isprintable()


def test_names_are_escaped_in_graphviz(model, tmp_path):
    run_for_text("inspect", model, "--dot", tmp_path / "graph.dot")

    svg = subprocess.check_output([require_program("dot"), "-Tsvg", tmp_path / "graph.dot"])

    lines = [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]
    assert set(ESCAPED_NAMES) <= {line.partition(": ")[2] for line in lines}


def test_names_are_escaped_in_html_source(model, tmp_path):
    run_for_text("profile", model, "--runs", 1, "--html", tmp_path / "page.html")
    source = (tmp_path / "page.html").read_text(encoding="utf-8")

    page = ParsedPage(source)

    assert page.tags.count("script") == 2
    assert "b" not in page.tags
    assert "<i>&.onnx" in page.texts
    profile = json.loads(next(text for text in page.texts if text.startswith('{"')))
    assert set(MARKUP_NAMES) <= {step["name"] for step in profile["steps"]}
    assert not re.search(r"https?:|\bsrc=|\bhref=|@import", source)


def test_names_are_escaped_in_rendered_html(model, tmp_path):
    run_for_text("profile", model, "--runs", 1, "--html", tmp_path / "page.html")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += [f"user-data-dir={tmp_path / 'browser'}"]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    command = [
        require_program("chromium"),
        *(f"--{flag}" for flag in flags),
        (tmp_path / "page.html").as_uri(),
    ]

    page = ParsedPage(
        subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=120)
    )

    assert set(ESCAPED_NAMES) <= set(page.texts)
    assert "b" not in page.tags
    # The roofline plot is svg last, so its circles show that no script failed.
    assert page.tags.count("circle") == len(MARKUP_NAMES)
    assert page.tags.count("rect") == page.tags.count("tr") - 1 >= len(MARKUP_NAMES)
