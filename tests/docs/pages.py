"""Lists the documentation pages, and extracts their Python examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CLUSTER_PAGE = ROOT / "docs/batch.md"


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def has_source_excerpts(page):
    """Return whether `page` is an internals page that quotes definitions without their imports."""
    examples = extract_examples(page)
    starts_with_definition = bool(examples) and examples[0].startswith(("@", "class ", "def "))
    return page.parent.name == "internals" and starts_with_definition
