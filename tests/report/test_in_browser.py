"""The page in headless Chromium."""

import pytest
from browser import started
from journals import AS_SHOWN, hostile_run

pytestmark = pytest.mark.slow

# The contrast of WCAG 2 between an element's text and its section, and how light the section is.
CONTRAST = """(() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .map((it) => ((it / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, it, place) => sum + it * [0.2126, 0.7152, 0.0722][place], 0.05);
  const ground = light(getComputedStyle(document.querySelector("section")).backgroundColor);
  const inks = [...document.querySelectorAll("h2, p, td, th, dt, pre, .badge, .findings a")]
    .map((it) => light(getComputedStyle(it).color));
  return [Math.min(...inks.map((it) => Math.max(it / ground, ground / it))), ground];
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with started(tmp_path_factory.mktemp("profile")) as chromium:
        yield chromium


@pytest.fixture
def page(browser, tmp_path):
    path = tmp_path / "report.html"
    path.write_text(hostile_run(tmp_path).html())
    browser.view(1200)
    browser.open(path)
    return path


def test_it_needs_nothing_else_and_users_text_stays_text(browser, page):
    asked = [it["request"]["url"] for it in browser.heard("Network.requestWillBeSent")]
    assert (asked, browser.heard("Log.entryAdded")) == ([page.as_uri()], [])
    assert browser.ask("document.querySelectorAll('script, img').length") == 0
    assert browser.ask("document.title") == f"{AS_SHOWN}: failed"


def test_its_policy_would_stop_a_script_that_got_in(browser, page):
    page.write_text(page.read_text().replace("<main>", "<script>ran = true</script><main>"))
    browser.open(page)
    assert browser.ask("[document.scripts.length, typeof ran]") == [1, "undefined"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_legible_in_light_and_dark(browser, page, scheme):
    browser.view(1200, scheme)
    contrast, ground = browser.ask(CONTRAST)
    assert contrast >= 4.5
    assert (ground > 0.5) == (scheme == "light")


@pytest.mark.parametrize("width", [360, 800, 1600])
def test_it_fits_the_window(browser, page, width):
    browser.view(width)
    browser.ask("document.querySelectorAll('details').forEach((it) => it.open = true)")
    assert browser.ask("document.documentElement.scrollWidth") <= width
    curve = "document.querySelector('#metrics .line.train').getBoundingClientRect().width"
    assert 0.5 * min(width, 1160) < browser.ask(curve) < width


def test_a_problem_links_to_its_evidence(browser, page):
    evidence = "document.querySelector('#attempt-2 pre').checkVisibility()"
    assert not browser.ask(evidence)
    browser.ask("document.querySelector('.problem a').click()")
    assert browser.ask(evidence)
