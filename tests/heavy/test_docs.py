import pytest

from tests.support import docs


@pytest.mark.parametrize("page", docs.runnable_pages(heavy=True), ids=lambda page: page.name)
def test_a_pages_snippets_run(page, tmp_path):
    docs.run_page(page, tmp_path)
