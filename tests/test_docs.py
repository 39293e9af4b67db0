"""The manual's examples run, and its links lead somewhere."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import standin
from tests.nbtune.helpers import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_the_examples_run_without_a_warning_from_nbtune(page, tmp_path):
    strict = "import warnings, nbtune\nwarnings.simplefilter('error', nbtune.TuningWarning)\n"
    if page.name == "stand-in-gpu.md" and not standin.is_active():
        pytest.skip("needs the stand-in GPU")
    if page.name == "pytorch.md" and not find_spec("torch"):
        pytest.skip("needs PyTorch")
    run(strict + "\n".join(examples(page)), folder=tmp_path, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
