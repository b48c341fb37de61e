"""Says what a run's folders lack. What is missing may be just what limits the run."""

from collections.abc import Sequence

from nebula.report.runs import Run


def find(run: Run) -> list[str]:
    """A sentence for each gap, with its cure."""
    gaps = []
    if absent := [name for name in run.unrecorded if name not in run.clouds]:
        gaps.append(
            f"The run folder of {_clouds(absent)} is missing, with its trace and metrics, so this "
            "page shows only part of the run: name every cloud's folder."
        )
    if empty := [name for name in run.unrecorded if name in run.clouds]:
        gaps.append(
            f"The metrics.jsonl of {_clouds(empty)} is missing or empty, so this page shows only "
            "part of the run: copy the whole run folder."
        )
    if untraced := [name for name in _untraced(run) if name not in absent]:
        gaps.append(
            f"The trace of {_clouds(untraced)} is missing or shows other steps: copy the "
            "timeline.json that it writes by the time it stops."
        )
    if not run.plan and _sends_in_bursts(run):
        gaps.append(
            "Only some steps use the link, and the plan, which says which, is missing: name it "
            "with --plan bundles/plan.json."
        )
    return gaps


def _clouds(names: Sequence[str]) -> str:
    return " and of ".join(f'cloud "{name}"' for name in names)


def _untraced(run: Run) -> list[str]:
    """Without any timeline, the plan stands in for all clouds alike."""
    timeline = run.timeline
    return [name for name in run.cloud_names if timeline and timeline.busy_share(name) is None]


def _sends_in_bursts(run: Run) -> bool:
    """So do clouds that exchange weights now and then, and no single step is typical of them."""
    quiet = sum(step["wire_bytes"] < run.step_bytes / 4 for step in run.steps)
    return quiet >= len(run.steps) / 3
