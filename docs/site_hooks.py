"""Makes one site of the manual, which is written to be read in the repository too."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
_LINK_OUT = re.compile(r"\]\(\.\./([^)#]+)")


def on_files(files: Files, config: Any) -> Files:
    """Adds the repository's files that the manual links to."""
    linked = {name for page in ROOT.glob("docs/*.md") for name in _LINK_OUT.findall(page.read_text("utf-8"))}
    for name in sorted(linked | {"CONTRIBUTING.md"}):
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    markdown = _LINK_OUT.sub(r"](\1", markdown).replace("](docs/", "](")
    return _with_docstrings(markdown) if page.file.src_uri == "api.md" else markdown


def _with_docstrings(reference: str) -> str:
    """After each module's table, the entry of each name in it."""
    introduction, *sections = reference.split("\n## ")
    parts = [introduction]
    for section in sections:
        module = section.split("`")[1]
        names = re.findall(r"^\| `(\w+)", section, re.MULTILINE)
        parts.append(section + "".join(f"\n::: {module}.{name}\n" for name in names))
    return "\n## ".join(parts)
