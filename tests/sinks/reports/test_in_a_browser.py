"""The pages in Chromium, used as a reader would."""

import json
import re
import shutil

import pytest
import torch

from tests.sinks.live.test_server import serving
from tests.support import Once, StopAt, job, scripted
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
        opened.set_default_timeout(20_000)
        expect.set_options(timeout=20_000)
        yield opened
        assert not errors and not opened.evaluate("window.broken")
        browser.close()


def chart(page, metric):
    return page.locator(f'figure[data-metric="{metric}"]')


def order(page):
    return page.locator("#run-table tbody tr").evaluate_all("rows => rows.map(x => x.dataset.run)")


def fits_the_window(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def drag(page, canvas, start, end):
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 80)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 80)
    page.mouse.up()


def test_a_sweep_is_sorted_ticked_and_filtered_and_the_address_keeps_that(page, tmp_path):
    names = [f"trial-{n}" for n in range(13)] + ["long-" * 12]
    for number, name in enumerate(names):
        score = 2.30301 + (number - 5) % 14 * 1e-5
        trainer, evals = scripted([{"val/loss": score, "val/acc": score}] * 3)
        config = {"adam": {"lr": 0.1 * (number % 3)}, "note": EVIL * (number == 1), "same": 1}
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
    page.get_by_role("button", name="None").click()
    for name in ("trial-2", "trial-7"):
        page.get_by_label(f"Show {name}", exact=True).check()
    page.reload()
    expect(chart(page, "val/loss").locator(".legend")).to_have_text("trial-2trial-7")
    assert order(page)[0] == "trial-4"
    page.get_by_label("Filter the runs").fill("adam.lr=0.1 test")
    assert order(page) == ["trial-7"]

    page.get_by_role("link", name="trial-7").click()
    expect(page.locator(".headline")).to_have_text("Finished at step 2, epoch 2 · test")
    page.go_back()
    page.get_by_label("Filter the runs").fill("")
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
    expect(chart(page, "train/loss")).to_have_class("chart full")
    page.keyboard.press("Escape")
    for axis in ("epoch", "time"):
        page.get_by_label("x-axis").select_option(axis)
        loss.tap(position={"x": 280, "y": 60})
        expect(page.locator("#tip")).to_contain_text("train/loss")
    page.get_by_label("Search the metrics").fill("layer/37")
    expect(chart(page, "layer/37")).to_have_attribute("data-lines", "1")
    page.get_by_label("Search the metrics").fill("bad")
    expect(chart(page, "val/bad")).to_contain_text("Every value is NaN")

    samples = page.locator('[data-media="predictions/val"]')
    expect(samples).to_contain_text("step 12, the best validation")
    expect(samples).to_contain_text(re.compile("steptextlatermine<img.*word end.*of 41"))
    samples.get_by_role("slider").press("Home")
    expect(samples.locator("output")).to_have_text("step 6")
    page.locator('[data-media="media/picture"] img').click()
    assert page.locator(".media.full img").bounding_box()["width"] > 1000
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

    with serving(tmp_path) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("#run-count")).to_contain_text("No run has started")
        folder = RunFolder(tmp_path / "a", log_every=Every(steps=1), progress=False)
        trainer.attach(folder).fit(range(9000), epochs=1)
        expect(page.locator('[data-run="a"]')).to_contain_text("finished (seen)")
        expect(page.get_by_role("button", name="Zoom out")).to_be_visible()
        page.get_by_role("button", name="Zoom out").click()
        expect(figure).to_contain_text("of 7,000 rows")
    expect(page.locator("#made")).to_contain_text("The server does not answer")
