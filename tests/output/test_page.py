import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from pipeline import GateError, InputError, Report, publish
from pipeline.output.page import report_page
from tests.support.helpers import RTN, SHORT, report_of, run
from tests.support.reports import full_report

HOSTILE = """</title></style>"'><script>document.title='run'</script><img src="http://127.0.0.1:9/x">{{7*7}}"""
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page with its own guard off, so that anything it would fetch or run does show."""
    context = browser.new_context(bypass_csp=True)
    page, events = context.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def opened(content, width=1100):
        (tmp_path / "page.html").write_bytes(content)
        page.set_viewport_size({"width": width, "height": 700})
        page.goto((tmp_path / "page.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert set(events) == {(tmp_path / "page.html").as_uri()}
        return page

    yield opened
    context.close()


def test_a_job_writes_a_page_that_opens_on_its_verdict(show, model, data, out):
    report = run(model, out, data, **SHORT)
    page = show((out / "report.html").read_bytes())
    assert page.inner_text("body").startswith("Passed validation")
    assert f"{report.validation.kl:.3g}" in page.inner_text("header")
    assert report.float_weights[0].reason in page.inner_text("main")
    assert str(model) not in page.content()
    with pytest.raises(GateError):
        run(model, out, data, max_kl=1e-6, **SHORT)
    header = show((out / "failed/report.html").read_bytes()).inner_text("header")
    assert header.startswith("Failed validation") and "--max-kl" in header


@pytest.mark.parametrize(("layers", "workers", "width"), [(30, 2, 1100), (126, 64, 340)])
def test_the_charts_show_every_layer_and_task_to_scale(show, layers, workers, width):
    report = full_report(layers, workers)
    page = show(report_page(report), width)
    heights = "marks => marks.map(mark => 100 - mark.cy.baseVal.valueInSpecifiedUnits)"
    ours, rounded = (page.locator(f"circle.{kind}").evaluate_all(heights) for kind in ("after", "before"))
    errors = [(sum(result.error for result in shard.results.values()) / 5) ** 0.5 for shard in report.shards]
    assert [height / ours[0] for height in ours] == pytest.approx([error / errors[0] for error in errors], rel=1e-3)
    assert all(0 < after < before <= 100 for after, before in zip(ours, rounded, strict=True))
    assert page.locator(".shifts rect").count() == len(report.timeline)
    assert page.locator(".sample mark").all_inner_texts() == ["100 °C.", "sea level.", ""]


def test_names_and_text_from_users_files_stay_text(show):
    page = show(report_page(full_report(3, text=HOSTILE + "x" * 300, failure=HOSTILE)), 340)
    assert page.title() == "Failed validation: shardquant report"
    assert page.locator("script, img, [src], a").count() == 0
    assert page.inner_text("body").count(HOSTILE) > 25
    assert "differs" in page.inner_text("header")


def test_a_report_of_the_first_release_still_renders_and_publishes(model, out):
    run(model, out, method="rtn")
    report = {key: value for key, value in report_of(out).items() if key not in ("mix", "timeline")}
    for shard in report["shards"]:
        del shard["results"]
    for key in ("kl_standard_error", "kl_p99", "shard_checks", "generations"):
        del report["validation"][key]
    (out / "report.json").write_text(json.dumps(report))
    (out / "report.html").unlink()
    assert b"Weights have 4 bits" in report_page(Report.model_validate(report))
    assert "report.html" in publish(out, "owner/model", dry_run=True).files


@pytest.mark.parametrize("edited", [False, True], ids=["their own", "ours, edited"])
def test_a_users_page_is_not_replaced(model, out, edited):
    run(model, out, **RTN)
    ours = (out / "report.html").read_bytes()
    assert b"Not validated" in ours
    (out / "report.html").write_bytes(theirs := ours.replace(b"<main>", b"<main>A note") if edited else b"precious")
    with pytest.raises(InputError, match=r"report\.html that shardquant did not write"):
        run(model, out, bits=8, **RTN)
    assert (out / "report.html").read_bytes() == theirs


def test_a_users_page_among_the_failed_reports_is_kept(model, out):
    run(model, out, **RTN)
    (out / "failed").mkdir()
    (out / "failed/report.html").write_text("precious")
    with pytest.raises(InputError, match=r"failed/report\.html that shardquant did not write"):
        run(model, out, method="rtn", max_kl=1e-6)
    run(model, out, bits=8, **RTN)
    assert [path.read_text() for path in (out / "failed").iterdir()] == ["precious"]
