import re
from urllib.parse import unquote, urlsplit

import pytest

from support.pages import PAGES, ROOT, anchors, links, name_of


def broken_links(page):
    def resolves(url):
        target = page.parent / unquote(url.path) if url.path else page
        return target.exists() and (not url.fragment or url.fragment in anchors(target))

    return [link for link in links(page) if not (url := urlsplit(link)).scheme and not resolves(url)]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_found(tmp_path):
    text = "# It's `on_error`\n[a](#its-on_error) [b](#gone) ![c](gone.png)\n\n|x|\n|-|\n|[d](page.md#gone)|"
    (page := tmp_path / "page.md").write_text(text)
    assert broken_links(page) == ["#gone", "gone.png", "page.md#gone"]


def test_every_source_file_that_a_page_names_exists():
    folders = "runtime|kernel|providers|integrations|cli|tests|examples|bench"
    named = {path for page in PAGES for path in re.findall(rf"`((?:{folders})/[\w/.]*)`", page.read_text())}
    assert named and [path for path in sorted(named) if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    listed = {urlsplit(link).path for link in links(ROOT / "README.md")}
    assert {name_of(page) for page in PAGES if page.parent == ROOT / "docs"} - listed == set()
