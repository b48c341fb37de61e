"""The report's timeline and verdict, on made-up runs whose times are known."""

import json
import re
from itertools import combinations, permutations
from pathlib import Path

import pytest

from nebula.console import format_bytes
from nebula.report import charts, runs, tables, timeline
from nebula.report.diagnosis import diagnose
from nebula.report.runs import Run


def make_run(busy, sent_bytes, codec="none", alternatives=(), predicted=1.0, **metrics):
    """Its steps take a second, and its link carries a million bytes in that time."""
    link = {"between": ["home", "rented"], "bandwidth": 8e6, "rtt": 0.2, "phases": []}
    plan = {
        "clouds": [
            {"name": name, "busy_seconds_per_step": seconds}
            for name, seconds in zip(link["between"], busy, strict=True)
        ],
        "links": [link | {"forward": codec, "backward": codec, "bytes_per_step": [0, sent_bytes]}],
        "wire_bytes_per_step": sent_bytes,
        "predicted_seconds_per_step": predicted,
        "alternatives": [
            {"changes": key, "to": to, "predicted_seconds_per_step": s, "missing_memory_bytes": m}
            for key, to, s, m in alternatives
        ],
    }
    steps = [{"step": n, "seconds": 1.0, "wire_bytes": sent_bytes, **metrics} for n in (1, 2, 3)]
    return Run("run", steps, [], {}, plan, {})


@pytest.mark.parametrize(
    ("run", "limit", "advice"),
    [
        (make_run((0.3, 0.3), 9e5), "rented → home is sending for an estimated 90%", '"auto"'),
        (make_run((0.3, 0.3), 9e5, "int4"), "The link limits", "low_rank_split"),
        (make_run((0.8, 0.9), 1e5), "Compute limits this run: rented", "More threads"),
        (make_run((0.9, 0.2), 1e5), "and rented for only 20%", "partition.cuts"),
        (make_run((0.3, 0.3), 1e5), "round trips of 200 ms", "train.batch_size"),
        (make_run((0.3, 0.3), 1e5, predicted=0.4), "slower than the plan", "predicted 400 ms"),
    ],
)
def test_the_limit_is_named_with_its_remedy(run, limit, advice):
    found = diagnose(run)
    assert limit in found.limit
    assert advice in found.advice


def test_the_planners_best_alternative_that_fits_is_suggested():
    others = [("schedule", "gpipe", 0.9, 0), ("schedule", "auto", 0.7, 0), ("cut", "x", 0.1, 9)]
    others.append(("micro_batches", "32", 0.1, 0))
    advice = diagnose(make_run((0.3, 0.3), 1e5, alternatives=others)).advice
    assert advice == 'With plan.schedule = "auto", the planner predicts a step 30% shorter.'


def test_a_harmful_codec_is_mentioned():
    run = make_run((0.8, 0.8), 1e5, "int2", **{"codec_error.backward.rented.home": 0.49})
    assert "The backward codec int2 has an error of 49%" in diagnose(run).advice


def write_trace(folder, clock, spans):
    """`spans` are (track, category, name, start, end, step), in seconds after `clock`."""
    tracks = list(dict.fromkeys(track for track, *_ in spans))
    events = [{"ph": "M", "tid": i, "args": {"name": track}} for i, track in enumerate(tracks)]
    for track, category, name, start, end, step in spans:
        times = {"ts": 1e6 * (clock + start), "dur": 1e6 * (end - start)}
        names = {"tid": tracks.index(track), "cat": category, "name": name}
        events.append({"ph": "X", **names, **times, "args": {"step": step}})
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    folder.mkdir()
    (folder / "trace.json").write_text(f'{{"traceEvents":[\n{lines}\n]}}\n')
    return folder


def test_the_median_step_is_cut_out_across_clocks(tmp_path):
    home, rented, start = [], [], 0
    for step, seconds in enumerate([9, 4, 2, 8, 1], 1):
        end = start + seconds
        update = ("compute", "stage", "update.x (update)", end - 0.5, end, step)
        home += [("compute", "stage", "forward.0 (forward)", start, start + 0.5, step), update]
        home.append(("compute", "op", "matmul", start, end, step))
        home.append(("to rented", "transfer", "to rented", start + 0.5, start + 0.6, step))
        rented += [("from home", "transfer", "from home", start + 0.5, end - 0.5, step), update]
        start = end
    folders = {
        "home": write_trace(tmp_path / "home", 100, home),
        "rented": write_trace(tmp_path / "rented", 77_777, rented),
    }
    found = timeline.read(folders, 1, shares_clock=False)
    assert (list(found.steps), found.seconds) == ([2], pytest.approx(4))
    shares = {lane.name: lane.busy_share for lane in found.lanes}
    assert shares == pytest.approx({"home": 0.25, "home → rented": 0.75, "rented": 0.125})
    assert list(found.lanes[0].gaps()) == [pytest.approx((0.5, 3.5))]


def write_cloud(folder, peers, busy, steps=range(1, 7), sent=lambda step: 1000):
    """A folder of `neb-run` whose steps take a second."""
    spans = []
    for step in steps:
        spans.append(("compute", "stage", "update.x (update)", step - busy, step, step))
        spans += [(f"to {peer}", "transfer", "to", step - 0.2, step - 0.1, step) for peer in peers]
    write_trace(folder, 0, spans)
    (folder / "run.json").write_text(json.dumps({"plan_hash": "h", "cloud": folder.name}))
    lines = (
        {"step": n, "seconds": 1, "sent_bytes": sent(n), "wire_bytes": 2 * sent(n)} for n in steps
    )
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


@pytest.fixture
def chain(tmp_path):
    """The last of three clouds limits the run, and the first looks as if it did."""
    clouds = [("home", ["mid"], 0.65), ("mid", ["home", "far"], 0.2), ("far", ["mid"], 0.95)]
    return [write_cloud(tmp_path / name, peers, busy) for name, peers, busy in clouds]


def test_only_all_folders_give_a_verdict(chain):
    (whole,) = runs.load(chain, [])
    assert "far is busy for 95%" in diagnose(whole).limit
    assert tables.figures(whole)["Traffic a step"] == format_bytes(3000)
    for some in (*combinations(chain, 1), *combinations(chain, 2)):
        (run,) = runs.load(some, [])
        assert diagnose(run).limit == "What limits this run cannot be told."
        named = re.findall(r'cloud "(\w+)"', diagnose(run).advice)
        assert named
        assert not set(named) & {folder.name for folder in some}
        assert tables.figures(run)["Traffic a step"].startswith("at least ")


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("")])
@pytest.mark.parametrize(
    ("file", "said"),
    [("trace.json", 'The trace of cloud "far"'), ("metrics.jsonl", 'metrics.jsonl of cloud "far"')],
)
def test_a_folder_that_lacks_a_file_gets_no_verdict(chain, damage, file, said):
    damage(chain[2] / file)
    found = diagnose(*runs.load(chain, []))
    assert "cannot be told" in found.limit
    assert said in found.advice


def test_clouds_that_exchange_now_and_then_get_no_verdict_without_their_plan(tmp_path):
    folders = [
        write_cloud(tmp_path / name, [peer], 0.9, sent=lambda step: 100 if step % 3 else 10**6)
        for name, peer in permutations(["home", "rented"])
    ]
    found = diagnose(*runs.load(folders, []))
    assert "cannot be told" in found.limit
    assert "--plan" in found.advice


def test_a_verdict_without_any_trace_says_so():
    assert "No trace shows a whole step" in diagnose(make_run((0.8, 0.9), 1e5)).limit


def test_a_long_run_is_thinned_to_its_means():
    steps = [{"step": step, "loss": step % 2, "seconds": 1} for step in range(1, 10_001)]
    raw = charts.learning([Run("run", steps, [], {}, {}, {})])[0].figure.data[0]
    assert (len(raw.x), raw.x[-1], set(raw.y)) == (1000, 10_000, {0.5})
