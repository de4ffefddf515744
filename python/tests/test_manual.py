"""The examples of the manual run, and print what it says. Its Rust examples are doctests of the crate."""

import os
import re
from contextlib import closing

import pytest
from manual import ROOT, Reader, agrees, blocks_of

GUIDES = ["README.md", "docs/tutorial.md", "docs/recipes.md"]
PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RUN = ("sh", "python", "toml")


def follow(page, folder, builds):
    with closing(Reader(folder, builds)) as reader:
        for block in blocks_of((ROOT / page).read_text()):
            if block.language in RUN:
                print(f"{page}:{block.line}")
                printed = getattr(reader, block.language)(block.code)
                assert block.output is None or agrees(printed, block.output), f"it printed:\n{printed}"


@pytest.mark.skipif("KEOPSC_COMMAND" not in os.environ, reason="scripts/test builds the command")
@pytest.mark.parametrize("page", PAGES)
def test_a_page_can_be_followed(page, tmp_path):
    follow(page, tmp_path, builds=False)


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_can_be_followed_from_a_fresh_clone(page, tmp_path):
    follow(page, tmp_path, builds=True)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_the_tests(page):
    languages = {block.language for block in blocks_of((ROOT / page).read_text())}
    assert languages <= {*RUN, "rust", *(() if page in GUIDES else ("bash", "c", "text"))}
    assert "rust" not in languages or f'include_str!("../{page}")' in (ROOT / "src/lib.rs").read_text()


@pytest.mark.parametrize("page", [*PAGES, "benches/README.md"])
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        file = (ROOT / page).parent / path if path else ROOT / page
        assert file.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], path


@pytest.mark.parametrize(
    ("printed", "shown", "expected"),
    [
        ("[ 1.25 -3.  ]\n", "[1.24 -3.]", True),
        ("1.26", "1.24", False),
        ("-1.24", "1.24", False),
        ("2 rows", "3 rows", False),
        ("2 rows", "2 cows", False),
        ("1 2", "1", False),
        ("12", "1 2", False),
        ("a\nb 1e-15\nc 5", "a … c 5", True),
    ],
)
def test_the_comparison_of_outputs(printed, shown, expected):
    assert agrees(printed, shown) == expected
