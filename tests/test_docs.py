import re

import pytest

from tests.support import docs


@pytest.mark.parametrize("page", docs.runnable_pages(heavy=False), ids=lambda page: page.name)
def test_a_pages_snippets_run(page, tmp_path):
    docs.run_page(page, tmp_path)


@pytest.mark.parametrize("page", docs.PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = docs.PAGES[0].read_text()
    assert [page.name for page in docs.PAGES[1:] if f"docs/{page.name}" not in readme] == []
