"""The pages in Chromium, used as a reader would."""

import json
import re
import shutil
import signal

import pytest
import torch

from tests.sinks.live.test_server import serving
from tests.support import At, Once, StopAt, job, scripted
from trainbus import (
    Change,
    EpochEnd,
    Eval,
    Every,
    Image,
    IterEnd,
    Log,
    Monitor,
    Rollback,
    RunFolder,
    Stop,
)
from trainbus.sinks import cli

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH"),
]
EVIL = "<img src=x onerror=window.broken=1>"
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        flags = [f"--disable-{each}" for each in QUIET]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        opened, errors = (
            browser.new_page(viewport={"width": 1280, "height": 800}, has_touch=True),
            [],
        )
        opened.on("pageerror", lambda error: errors.append(error))
        opened.set_default_timeout(15_000)
        expect.set_options(timeout=15_000)
        yield opened
        assert not errors and not opened.evaluate("window.broken")
        browser.close()


def chart(page, metric):
    return page.locator(f'#charts figure[data-metric="{metric}"]')


def order(page):
    return page.locator("#run-table tbody tr").evaluate_all("rows => rows.map(x => x.dataset.run)")


def fits_the_window(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def drag(page, canvas, start, end, down=0):
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 80)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 80 + down)
    page.mouse.up()


def in_address(page, name):
    return page.evaluate("name => new URLSearchParams(location.hash.slice(1)).getAll(name)", name)


def test_a_sweep_is_sorted_ticked_and_filtered_and_the_address_keeps_that(page, tmp_path):
    names = [f"trial-{n}" for n in range(13)] + ["long-" * 12]
    for number, name in enumerate(names):
        score = 2.30301 + (number - 5) % 14 * 1e-5
        trainer, evals = scripted([{"val/loss": score, "val/acc": score}] * 3)
        config = {"adam": {"lr": 0.1 * (number % 3)}, "note": EVIL * (number == 1), "same": 1}
        config |= {"decay": 1 / (number + 3), "seed": 2**63 + number}
        best = [Monitor("val/loss", "min"), Monitor("val/acc", "max")]
        folder = RunFolder(tmp_path / name, best=best, config=config, progress=False, report=False)
        trainer.attach(folder, StopAt(2 * (number == 7), final=True)).fit(
            [0], epochs=3, evals=evals
        )
    assert cli.main(["report", str(tmp_path)]) == 0
    page.goto((tmp_path / "comparison.html").as_uri())
    expect(chart(page, "val/loss")).to_have_attribute("data-lines", "14")
    assert page.locator("figure.chart b").first.text_content() == "val/loss"
    assert "same" not in page.locator("#run-table thead").text_content()

    page.get_by_role("button", name="best val/loss").press("Enter")
    assert order(page)[:2] == ["trial-5", "trial-6"]
    assert "2.30301 ★" in page.locator('[data-run="trial-5"]').text_content()
    page.get_by_role("button", name="best val/acc").click()
    assert order(page)[0] == "trial-4"
    for typed, names in {
        "decay = 0.333333": ["trial-0"],
        "lr>0.1 decay>=0.125": ["trial-2", "trial-5"],
        "best val/loss < 2.30303": ["trial-5", "trial-6"],
        "seed=9223372036854775811": ["trial-3"],
        "rate>1": [],
    }.items():
        page.get_by_label("Filter the runs").fill(typed)
        assert sorted(order(page)) == names, typed
    expect(page.locator("#run-count")).to_contain_text('No column is called "rate"')
    page.get_by_label("Filter the runs").fill("")
    page.get_by_role("button", name="None").click()
    for name in ("trial-2", "trial-7"):
        page.get_by_label(f"Show {name}", exact=True).check()
    page.reload()
    expect(page.locator("#legend")).to_have_text("trial-2trial-7")
    expect(page.locator("#differences")).to_contain_text("adam.lr 0.2 → 0.1")
    assert "note" not in page.locator("#run-table thead").text_content()
    page.locator("#legend button").first.press("Enter")
    expect(chart(page, "val/loss")).to_have_attribute("data-lines", "1")
    expect(page.locator("#legend button").first).to_be_focused()
    assert order(page)[0] == "trial-4"
    page.get_by_label("Filter the runs").fill("adam.lr=0.1 test")
    assert order(page) == ["trial-7"]

    page.get_by_role("link", name="trial-7").click()
    expect(page.locator(".headline")).to_have_text("Finished at step 2, epoch 2 · test")
    page.go_back()
    page.get_by_label("Filter the runs").fill("")
    page.evaluate("location.hash = 'run=gone'")
    expect(page.locator("#above")).to_contain_text("There is no run called gone")
    page.set_viewport_size({"width": 375, "height": 700})
    assert fits_the_window(page)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_a_run_shows_every_metric_its_media_and_what_happened(page, tmp_path):
    def fit(*more):
        run = job()
        text = EVIL + "word " * 400 + "end"

        def score(_):
            return {
                "acc": -abs(run.trainer.epoch - 2),
                "confusion": torch.eye(10),
                "bad": torch.nan,
            }

        records = lambda _: [{"step": "mine", "text": text}] + [{"later": 1}] * 40  # noqa: E731
        many = {f"layer/{n}": float(n) for n in range(38)}
        run.trainer.on(IterEnd)(lambda event: Log(many))
        run.trainer.on(EpochEnd)(lambda event: Log({"picture": Image(torch.rand(3, 9, 9))}))
        folder = RunFolder(tmp_path, best=Monitor("val/acc", "max"), log_every=Every(steps=3))
        evals = {"val": Eval([0], records, score)}
        run.trainer.attach(folder, *more).fit(
            run.data, epochs=4, evals=evals, resume=folder.latest()
        )

    fit(StopAt(8))
    record = json.loads((tmp_path / "run.json").read_text())
    del record["attempts"][0]["end"]  # As a kill leaves it.
    (tmp_path / "run.json").write_text(json.dumps(record))
    fit(Once(at10=Change("lr", "halved", {"factor": 0.5}), at20=Rollback(20, 20)))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#key")).to_contain_text(re.compile("kill.*resume.*command.*roll-back"))
    expect(page.locator("#below")).to_contain_text(re.compile("was killed.*resumed on.*halved"))
    expect(page.locator("#below")).to_contain_text("Their dataset indices")
    assert page.locator("figure.chart b").first.text_content() == "val/acc"
    assert not page.locator('figure.chart[data-metric*="confusion"]').count()
    assert page.locator(".matrix td").count() == 110

    loss = chart(page, "train/loss").locator("canvas")
    expect(chart(page, "train/loss")).to_have_attribute("data-lines", "1")
    loss.press("ArrowRight")
    expect(page.locator("#tip")).to_contain_text("the mean of steps 1 to 3")
    loss.press("+")
    assert "zoom=" in page.url
    loss.press("0")
    loss.press("Enter")
    expect(page.locator("#full canvas")).to_be_focused()
    page.go_back()
    expect(loss).to_be_focused()
    drag(page, loss, 0.3, 0.6, down=90)
    zoom = in_address(page, "zoom")
    assert len(zoom) == len(in_address(page, "y train/loss")) == 2
    page.keyboard.down("Shift")
    drag(page, loss, 0.5, 0.4)
    page.keyboard.up("Shift")
    assert all(float(a) > float(b) for a, b in zip(in_address(page, "zoom"), zoom, strict=True))
    loss.dblclick()
    assert not in_address(page, "zoom") and not in_address(page, "y train/loss")
    for axis in ("epoch", "time"):
        page.get_by_label("x-axis").select_option(axis)
        loss.tap(position={"x": 280, "y": 60})
        expect(page.locator("#tip")).to_contain_text("train/loss")
    page.get_by_label("Search the metrics").fill("layer/37")
    expect(chart(page, "layer/37")).to_have_attribute("data-lines", "1")
    page.get_by_label("Search the metrics").fill("bad")
    expect(chart(page, "val/bad")).to_contain_text("Every value is NaN")

    samples = page.locator('[data-media="predictions/val"]')
    expect(page.locator(".steps")).to_contain_text("step 12, the best validation")
    expect(samples).to_contain_text(re.compile("steptextlaterpin 1mine<img.*word end.*of 41"))
    samples.locator(".scrolls").evaluate("box => box.scrollTop = 50")
    page.get_by_label("The step").press("Home")
    expect(page.locator(".media output")).to_have_text(["step 6"] * 3)
    assert samples.locator(".scrolls").evaluate("box => box.scrollTop") == 50
    page.get_by_label("Search the records").fill("mine")
    expect(samples).to_contain_text("of 1 that match, among 41")
    page.get_by_label("Pin row 1").click()
    page.reload()
    expect(samples.locator(".pinned")).to_contain_text(re.compile("6mine.*12mine.*18mine"))
    page.locator('[data-media="media/picture"] img').click()
    assert page.locator("#full img").bounding_box()["width"] > 1000
    page.keyboard.press("Escape")
    page.set_viewport_size({"width": 375, "height": 700})
    assert fits_the_window(page)


def test_a_live_run_appears_and_grows_and_zooming_brings_back_every_row(page, tmp_path):
    trainer, _ = scripted([{"train/loss": n % 7} for n in range(9000)])
    figure = chart(page, "train/loss")

    @trainer.on(IterEnd)
    def look(event):
        if event.step == 6001:
            expect(figure).to_contain_text("of 6,000 rows. Zoom in")
            expect(page.locator('[data-run="a"]')).to_contain_text("live")
            drag(page, figure.locator("canvas"), 0.3, 0.4)
            expect(figure).not_to_contain_text("Thinned")
        return Stop("seen") if event.step == 7000 else None

    with serving(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("#run-count")).to_contain_text("No run has started")
        folder = RunFolder(tmp_path / "a", log_every=Every(steps=1), progress=False)
        trainer.attach(folder).fit(range(9000), epochs=1)
        expect(page.locator('[data-run="a"]')).to_contain_text("finished (seen)")
        page.get_by_role("button", name="Zoom out").click()
        expect(figure).to_contain_text("of 7,000 rows")
    expect(page.locator("#lost")).to_contain_text("The server does not answer")


def test_a_run_that_explodes_does_not_flatten_the_others(page, tmp_path):
    for name, growth in (("calm", 0.9), ("wild", 10.0)):
        trainer, _ = scripted([{"train/loss": growth**n} for n in range(12)])
        folder = RunFolder(tmp_path / name, log_every=Every(steps=1), progress=False, report=False)
        trainer.attach(folder).fit(range(12), epochs=1)
    assert cli.main(["report", str(tmp_path)]) == 0
    page.goto((tmp_path / "comparison.html").as_uri())
    expect(chart(page, "train/loss")).to_contain_text("leaves out 11 outliers")
    page.get_by_label("outliers").check()
    expect(chart(page, "train/loss")).not_to_contain_text("outliers")


def test_an_update_leaves_the_reader_alone_and_what_is_at_the_end_follows(page, tmp_path):
    def fit(epochs, *more):
        run, folder = job(), RunFolder(tmp_path, log_every=Every(steps=1), progress=False)
        run.trainer.on(EpochEnd)(lambda event: Log({"picture": Image(torch.rand(3, 9, 9))}))
        evals = {"val": Eval([0], lambda _: [{"id": "a", "text": f"at {run.trainer.step}"}])}
        run.trainer.attach(folder, *more).fit(
            run.data, epochs=epochs, evals=evals, resume=folder.latest()
        )

    with pytest.raises(ZeroDivisionError):
        fit(3, At(14, lambda: 1 / 0))
    with serving(tmp_path) as server:
        page.goto(server.url)
        loss = chart(page, "train/loss")
        expect(loss).to_have_attribute("data-lines", "1")
        loss.scroll_into_view_if_needed()
        drag(page, loss.locator("canvas"), 0.6, 1.0)
        page.get_by_label("Pin row 1").click()
        page.locator("#above pre").select_text()
        page.get_by_label("Pin row 1").evaluate("pin => pin.focus()")
        state = "[String(getSelection()), document.activeElement.ariaLabel]"
        before = page.evaluate(state)
        fit(5)
        expect(page.locator(".headline")).to_contain_text("Finished at step 30")
        expect(page.locator(".media output")).to_have_text(["step 30"] * 2)
        expect(page.locator(".pinned")).to_contain_text(re.compile("at 6.*at 30"))
        assert page.evaluate(state) == before and "ZeroDivisionError" in before[0]
        expect(page.locator("#above pre")).to_be_visible()
        expect(page.locator(".media img")).to_have_js_property("naturalWidth", 9)
        loss.locator("canvas").press("End")
        expect(page.locator("#tip")).to_contain_text("at step 30")
        loss.locator("canvas").press("Home")
        expect(page.locator("#tip")).to_contain_text(re.compile(r"at step 2\d"))


def test_the_page_says_when_the_server_hangs_or_has_been_restarted(page, tmp_path):
    for name in ("first/a", "second/b"):
        run = job()
        run.trainer.attach(RunFolder(tmp_path / name, progress=False)).fit(run.data, epochs=1)
    state, warning = page.locator("#made"), page.locator("#lost")
    with serving(tmp_path / "first") as server:
        page.goto(server.url + "#search=loss")
        expect(state).to_have_text("Live")
        server.process.send_signal(signal.SIGSTOP)
        expect(warning).to_contain_text("does not answer")
        server.process.send_signal(signal.SIGCONT)
        expect(state).to_have_text("Live")
        expect(warning).to_be_hidden()
    with serving(tmp_path / "second", server.port) as server:
        expect(warning).to_contain_text("has been restarted")
        expect(warning).to_be_in_viewport()
        assert state.text_content() == "Not live" and order(page) == ["a"]
        page.get_by_label("The new address").fill(server.url)
        expect(state).to_have_text("Live")
        assert order(page) == ["b"] and in_address(page, "search") == ["loss"]
