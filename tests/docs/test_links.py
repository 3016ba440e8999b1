"""Links and anchors between the pages, and to the checkout's files."""

import re
from collections import Counter

import pytest

from tests.docs.pages import CHECKOUT, PAGES, headings, prose


def links(text):
    """Those within the checkout. Nothing is fetched."""
    found = re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", prose(text)))
    return [each for each in found if not re.match(r"\w+:", each)]


def anchors(text):
    """As GitHub makes them."""
    seen = Counter()
    for heading in headings(text):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def broken(page):
    for link in links(page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert list(broken(page)) == []


def test_broken_links_are_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# C++ and `te`\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n\n"
        "[a](#c-and-te) [`b`](a.md#twice-1) [c](#twice-2) [d\ne](b.md) [f](#comment) `x[i](j)`\n"
    )
    assert list(broken(page)) == ["#twice-2", "b.md", "#comment"]


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", readme.read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(str(page.relative_to(CHECKOUT)) for page in others)
