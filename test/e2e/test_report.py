"""`nebula report` on real runs, read as HTML and shown in a browser."""

import html.parser
import json
import re
import shutil
import subprocess
from statistics import fmean

import pytest

import bare_clouds
from harness import TIMEOUT_SECONDS, nebula, read_lines, settings
from nebula.console import format_bytes
from nebula.report import runs

MARKUP = "<img src=x>"


class Page(html.parser.HTMLParser):
    """The elements, the text outside scripts, and each figure's Plotly traces by its caption."""

    def __init__(self, source):
        super().__init__()
        self.elements, self.figures, self._texts = [], {}, []
        self._open = None
        self.feed(source)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self._open = (tag, dict(attributes))
        self.elements.append(self._open)

    def handle_endtag(self, tag):
        self._open = None

    def handle_data(self, data):
        tag, attributes = self._open or ("", {})
        if attributes.get("type") == "application/json":
            self.figures[self._caption] = json.loads(data)["data"]
        elif tag not in ("script", "style"):
            self._texts.append(data)
        if tag == "figcaption":
            self._caption = data

    def figure(self, start):
        return next(traces for title, traces in self.figures.items() if title.startswith(start))


def report(*arguments, out):
    nebula("report", *arguments, "--out", out)
    return Page(out.read_text())


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """Two `neb-run` processes with traces, on a link that takes nearly all of a step."""
    folder = tmp_path_factory.mktemp("apart")
    job = bare_clouds.Job(folder, settings=["link.0.bandwidth=1Mbit/s", "train.steps=6"])
    with bare_clouds.Run(job, folder / "runs", "--slow-links") as run:
        run.finish()
    return [folder / "runs/home", folder / "runs/rented", "--plan", folder / "bundles"]


@pytest.fixture
def marked(mlp_job):
    """A run whose folder, data file, class and model are named with markup."""
    folder = mlp_job.parent
    (folder / "train.safetensors").rename(folder / f"{MARKUP}.safetensors")
    phases = '[{ from_step = 21, forward = "fp16", backward = "int4" }]'
    values = {"link.0.forward": "int8", "link.0.phases": phases, "train.eval_every": 20}
    values["data.train"] = f"{MARKUP}.safetensors"
    out = folder / f"<b>{MARKUP}"
    nebula("train", mlp_job, "--out", out, *settings(values))
    manifest = out / "bundles/home/data/manifest.json"
    names = {"label_names": [MARKUP, "</script><script>alert(1)</script>", "{{ 6 * 7 }}"]}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | names))
    steps = [step | {f"loss.{MARKUP}</script>": 0.5} for step in read_lines(out / "metrics.jsonl")]
    (out / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    return out


def test_the_page_has_the_runs_numbers_and_its_names_stay_text(marked, tmp_path):
    page = report(marked, out=tmp_path / "report.html")
    steps = read_lines(marked / "metrics.jsonl")
    assert {"forward", "transfer"} <= {trace["name"] for trace in page.figure("Step ")}
    assert re.search(r"could rebuild the data from (activations|what it receives)", page.text)
    assert "no raw data" not in page.text
    raw, _, scored = page.figure("Loss, smoothed")
    assert raw["y"] == pytest.approx([step["loss"] for step in steps], rel=1e-5)
    assert scored["x"] == [20, 40]
    accuracy = json.loads((marked / "summary.json").read_text())["eval"]["accuracy"]
    assert f"Accuracy {accuracy:.4g}" in page.text
    for codecs, part in (("int8 none", steps[:20]), ("fp16 int4", steps[20:])):
        sent = format_bytes(fmean(step["wire_bytes"] for step in part))
        assert re.search(rf"{part[-1]['step']} {codecs} [\d.]+% \S+ (\S+ ){{1,2}}{sent}", page.text)

    for text in (f"<b>{MARKUP}", f"{MARKUP}.safetensors", f"Classes {MARKUP}, </script>", "6 * 7"):
        assert text in page.text
    assert page.figure("Loss of each model")[0]["name"] == "&lt;img src=x&gt;&lt;/script&gt;"
    assert [tag for tag, attributes in page.elements if "src" in attributes] == []
    assert [tag for tag, _ in page.elements].count("script") == len(page.figures) + 2


def test_clouds_that_ran_apart_make_one_run_with_a_timeline(apart, tmp_path):
    page = report(*apart, out=tmp_path / "report.html")
    assert "home + rented" in page.text
    assert "Segment 2" in page.text
    kinds = {trace["name"] for trace in page.figure("Step ")}
    assert kinds >= {"forward", "input gradient", "update", "transfer", "waiting"}

    (run,) = runs.load(apart[:2], apart[3:])
    lanes = {lane.name: lane for lane in run.timeline.lanes}
    assert list(lanes) == ["home", "home → rented", "rented → home", "rented"]
    forwards = [span for span in lanes["rented"].spans if span.name == "forward.1"]
    assert [span.figures["micro_batch"] for span in forwards] == [0, 1]


def test_one_cloud_without_its_plan_or_trace_still_reports(apart, tmp_path):
    alone = shutil.copytree(apart[1], tmp_path / "rented", ignore=lambda *_: ["trace.json"])
    with (alone / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    page = report(alone, out=tmp_path / "report.html")
    assert "Steps 6 " in page.text
    assert "--plan" in page.text


@pytest.mark.parametrize("with_plan", [True, False])
def test_one_clouds_folder_gets_no_verdict(apart, with_plan, tmp_path):
    plan = apart[2:] if with_plan else []
    said = nebula("report", apart[0], *plan, "--out", tmp_path / "report.html").stderr
    page = Page((tmp_path / "report.html").read_text())
    assert "What limits this run cannot be told." in page.text
    assert "limits this run:" not in page.text
    for text in (page.text, " ".join(said.split())):
        assert 'The run folder of cloud "rented" is missing, with its trace' in text


def test_mirrors_are_no_traffic_of_a_step(tmp_path):
    slow = ["link.0.bandwidth=20Mbit/s", "train.steps=30", "train.checkpoint_every=1"]
    mirror = ["cloud.rented.mirror_to=home", "train.mirror_every=1"]
    job = bare_clouds.Job(tmp_path, settings=slow + mirror)
    with bare_clouds.Run(job, tmp_path / "runs", "--slow-links") as clouds:
        clouds.finish()
    assert re.search(r"mirrored step [12]?\d of", clouds.log("home"))
    (run,) = runs.load([clouds.folder / name for name in job.clouds], [tmp_path / "bundles"])
    planned = run.plan["wire_bytes_per_step"]
    assert run.step_bytes == pytest.approx(planned, rel=0.1)
    for name in job.clouds:
        folder = clouds.folder / name
        summary = json.loads((folder / "summary.json").read_text())
        assert summary["wire_bytes_per_step"] == pytest.approx(planned, rel=0.1)
    traced = [span for lane in run.timeline.lanes if not lane.cloud for span in lane.spans]
    assert sum(span.figures["bytes"] for span in traced) < 1.5 * planned


def test_runs_stand_side_by_side(mlp_job, tmp_path):
    for name, codec in (("plain", "none"), ("small", "int4")):
        nebula("train", mlp_job, "--out", tmp_path / name, f"--set=link.0.forward={codec}")
    page = report(tmp_path / "plain", tmp_path / "small", out=tmp_path / "report.html")
    assert "Where the jobs differ link.0.forward none int4 Timeline" in page.text
    assert [trace["name"] for trace in page.figure("Bytes a step")] == ["plain", "small"]


def test_bad_input_is_named_and_nothing_is_lost(apart, tmp_path):
    def refusal(*arguments):
        return nebula("report", *arguments, cwd=tmp_path, status=2).stderr

    assert "holds no run" in refusal(tmp_path)
    assert "no plan.json" in refusal(apart[0], "--plan", apart[0] / "run.json")
    damaged = shutil.copytree(apart[0], tmp_path / "damaged")
    with (damaged / "metrics.jsonl").open("a") as metrics:
        metrics.write("{]\n")
    assert "metrics.jsonl:7: this is not JSON" in refusal(damaged)
    (tmp_path / "report.html").write_text("mine")
    assert "is no report" in refusal(*apart)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.soak
def test_chromium_draws_every_chart_offline_and_without_errors(marked, apart, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("install chromium")
    written = report(marked, *apart, out=tmp_path / "report.html")
    offline = ["unshare", "--net", "--map-root-user"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr"]
    options += [f"--user-data-dir={tmp_path / 'profile'}", "--virtual-time-budget=10000"]
    result = subprocess.run(
        [*offline, "chromium", *options, "--dump-dom", (tmp_path / "report.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=True,
    )
    messages = [line for line in result.stderr.splitlines() if ":CONSOLE" in line]
    assert [line for line in messages if "source: chrome://" not in line] == []
    shown = Page(result.stdout)
    drawn = [a for _, a in shown.elements if "js-plotly-plot" in (a.get("class") or "")]
    assert len(drawn) == [tag for tag, _ in written.elements].count("figure") > 8
    assert "img" not in [tag for tag, _ in shown.elements]
    # Only a chart's legend has this name.
    assert f"{MARKUP}</script>" not in written.text
    assert f"{MARKUP}</script>" in shown.text
