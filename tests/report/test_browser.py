import shutil

import pytest
from report.samples import audit_of, evaluation_of, model, scan_of, unread

from mysteryshop import write_report
from mysteryshop.verdicts.results import ProviderResult

MARKUP = """"'></title></text></svg></pre><img id=planted src=planted.png><script>window.ran=1</script>{{ 7*7 }}"""
NAME = MARKUP + "W" * 150
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"

RESULTS = {
    "audit": audit_of(
        model(name=NAME, classes=1000, departs=True),
        model("no-evidence", 1, name=NAME, classes=1000),
        model("inconclusive", name=NAME, misfit=NAME, cause="misfit"),
        unread(NAME),
        name=NAME,
        classes=1000,
        provider=ProviderResult(verdict="error", reasons=[NAME]),
    ),
    "one model": audit_of(model(name=NAME), name=NAME, exploratory=True),
    "scan": scan_of("flagged", "no-evidence", name=NAME),
    "evaluation": evaluation_of(0.9, 0.8, name=NAME),
}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the browser tests need chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET.split())


@pytest.fixture
def page(browser):
    # Without the page's own policy, which would hide a request or a script that should not be there.
    with browser.new_context(bypass_csp=True, offline=True) as context:
        yield context.new_page()


@pytest.mark.parametrize("kind", RESULTS)
def test_a_report_is_offline_inert_and_no_wider_than_the_screen(kind, page, tmp_path):
    path, requests = tmp_path / "report.html", []
    write_report(RESULTS[kind], path)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert page.locator("script, #planted").count() == 0
    assert MARKUP in page.inner_text("body")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for media, width in (("screen", 320), ("screen", 641), ("print", 670)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_result_in_a_notebook_styles_nothing_else(page):
    page.set_content(f"<h1>Notes</h1>{RESULTS['audit']._repr_html_()}")
    assert page.get_by_text("1 of 4 models shows evidence").is_visible()
    selectors = page.evaluate(
        """() => {
            const within = rule => rule.selectorText?.split(",") ?? [...rule.cssRules].flatMap(within);
            return [...document.styleSheets].flatMap(within);
        }"""
    )
    assert {selector.split()[0] for selector in selectors} == {".mysteryshop"}
