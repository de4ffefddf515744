"""Prints the crate's public API, from the pages that `cargo doc --features mpi` has made."""

import html
import os
import re
from pathlib import Path

PAGES = Path(os.environ.get("CARGO_TARGET_DIR", "target"), "doc/keopsc")
DECLARATIONS = re.compile(
    r'<(pre) class="rust item-decl">(.*?)</pre>|<(h[34]) class="code-header">(.*?)</h[34]>',
    re.DOTALL,
)
# The other automatic traits vary with the toolchain.
UNPINNED = re.compile(r"\b(Freeze|\w*Unpin|\w*UnwindSafe|StructuralPartialEq) for ")


def declarations(page: str) -> list[str]:
    lines, is_inherent = [], True
    for _, item, level, header in DECLARATIONS.findall(
        page.partition('id="blanket-implementations"')[0]
    ):
        markup = re.sub("<summary.*?</summary>", "", item or header).replace(
            "<div", " <div"
        )
        text = " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())
        if level == "h3":
            is_inherent = " for " not in text
        if (level != "h4" or is_inherent) and not UNPINNED.search(text):
            lines.append(f"    {text}" if level == "h4" else text)
    return lines


def main() -> None:
    for path in sorted(PAGES.rglob("*.*.html")):
        if lines := declarations(path.read_text()):
            print(f"# {path.relative_to(PAGES).with_suffix('')}", *lines, sep="\n")
    crates = r"pub use (?:\{|keopsc_runtime).*;"
    print(*re.findall(crates, Path("src/lib.rs").read_text()), sep="\n")


if __name__ == "__main__":
    main()
