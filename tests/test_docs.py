"""Links between the pages, and from the source to a page, lead somewhere."""

import re

import pytest

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def is_broken(folder, link):
    name, _, anchor = link.partition("#")
    if not (target := folder / name).exists():
        return True
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor else []
    return anchor and anchor not in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page).replace("](#", f"]({page.name}#"))
    assert [link for link in links if is_broken(page.parent, link)] == []


def test_the_pages_that_the_source_names():
    files = [path for folder in ("rocm_accel", "scripts", "tests") for path in (ROOT / folder).rglob("*.py")]
    links = {link for path in files for link in re.findall(r"\bdocs/[\w-]+\.md[#\w-]*", path.read_text())}
    assert links
    assert [link for link in links if is_broken(ROOT, link)] == []
