import pytest

from tests.report.browser import chromium, find_chromium


@pytest.fixture(scope="module")  # Playwright's event loop must be gone before any async test runs
def browser():
    pytest.importorskip("playwright")
    if find_chromium() is None:
        pytest.skip("Chromium is not installed")
    with chromium() as running:
        yield running


@pytest.fixture
def report(browser, cli, tmp_path):
    """Runs `callreceipt report` and opens its page. Any console message, dialog or request fails the test."""
    pages, trouble = [], []

    def run(*arguments, input=None, **context):
        out = tmp_path / f"report-{len(pages)}.html"
        result = cli("report", *arguments, "--out", out, input=input)
        assert result.returncode == 0, result.stderr
        pages.append(page := browser.new_page(**context))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == out.as_uri() or trouble.append(request.url))
        page.goto(out.as_uri())
        return page

    yield run
    for page in pages:
        page.close()
    assert trouble == []
