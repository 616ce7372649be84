"""Hooks for mkdocs. They add the README, the API reference, and the source files that pages link to."""

import pkgutil
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
PACKAGES = "kernel", "kernel.stores", "runtime", "providers"

_LINK_TO_SOURCE = re.compile(r"\]\(\.\./([\w/.-]+)\)")


def on_files(files, config):
    def add(path, content):
        files.append(File.generated(config, path, content=content))

    readme = re.sub(r"\]\((?!https?:|#)", "](../", (ROOT / "README.md").read_text())
    add("index.md", readme.replace("](../docs/", "]("))
    for package in PACKAGES:
        add(f"api/{package}.md", f"::: foldline.{package}")
    modules = (
        each.name for each in pkgutil.iter_modules([str(ROOT / "integrations")]) if not each.name.startswith("_")
    )
    sections = (f"::: foldline.integrations.{module}\n    options: {{heading_level: 2}}" for module in modules)
    add("api/integrations.md", "\n\n".join(["::: foldline.integrations", *sections]))
    for path in {path for page in files.documentation_pages() for path in _LINK_TO_SOURCE.findall(page.content_string)}:
        add(_page_of(path), _listing(path))
    return files


def on_page_markdown(markdown, **_):
    return _LINK_TO_SOURCE.sub(lambda link: f"]({_page_of(link[1])})", markdown)


def _page_of(path):
    return f"source/{path.rstrip('/')}.md"


def _listing(path):
    """A page that shows a source file, or all the Python files of a folder."""
    sources = sorted((ROOT / path).glob("*.py")) if (ROOT / path).is_dir() else [ROOT / path]
    sections = (
        f"# {source.relative_to(ROOT)}\n\n`````{source.suffix[1:]}\n{source.read_text()}\n`````" for source in sources
    )
    return "\n\n".join(sections)
