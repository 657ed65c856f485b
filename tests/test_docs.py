import re

import pytest

from tests.support import docs


@pytest.mark.slow
@pytest.mark.parametrize("page", docs.runnable_pages(heavy=False), ids=lambda page: page.name)
def test_a_pages_snippets_run(page, tmp_path):
    docs.run_page(page, tmp_path)


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = docs.PAGES[0].read_text()
    assert [page.name for page in docs.PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_architecture_names_real_files_and_every_golden_file():
    text = (docs.ROOT / "docs" / "architecture.md").read_text()
    golden = docs.ROOT / "tests" / "golden"
    found = set()
    for name in set(re.findall(r"`([\w/.*-]+(?:/|\.(?:py|json|bin|records|aio\w+)))`", text)):
        paths = [
            *(docs.ROOT / "aioloader").rglob(name),
            *docs.ROOT.glob(name),
            *golden.glob(name),
        ]
        assert paths or "NAME" in name, name
        found.update(paths)
    stored = {*golden.iterdir(), *golden.glob("formats/*")}
    assert stored - found == {golden / "formats", golden / "public-api.txt"}
