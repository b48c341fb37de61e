"""Compares fine-tuning with and without the low-rank split.

parts:
  ranks    BERT-Base on SST-2, split in its last block but one
  traffic  that model's bytes, with the labels shared and kept at home
  blocks   the small model on SST-2, split in each block
  pair     the small model on MultiNLI
  squad    the small model on SQuAD
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import recipes
from recipes import Panel, Run, Runs, Section, Settings, data_file, markdown_table

from nebula import job as jobs
from nebula.models import hub

HERE = Path(__file__).parent
SST2_ROWS = 10_000
TRAFFIC_STEPS = 4
UNSLOWED: Settings = {"link.0.bandwidth": None, "link.0.rtt": None}
# What lets two cores train BERT-Base. A frozen block costs a third of one that trains.
SHORTENED: Settings = {
    "model.freeze": ["embeddings", "layer.[0-7]"],
    "train.epochs": 1,
    "train.learning_rate": 1e-4,
    "cloud.home.threads": 1,
    "cloud.rented.threads": 1,
}


@dataclass(frozen=True)
class Comparison:
    """Runs of one job on one data set, which differ only in their split."""

    name: str
    runs: Runs
    job: Path
    settings: Settings

    @property
    def blocks(self) -> int:
        job = jobs.load(self.job, [*recipes.overrides(self.settings), *self.runs.overrides])
        config = hub.description_folder(job) / "config.json"
        return json.loads(config.read_text())["num_hidden_layers"]

    def unsplit(self) -> Run:
        """Cut at the end of the last block but one, which a split of that block stands in for."""
        cuts = [f"layer.{self.blocks - 1}"]
        route = ["home", "rented"]
        if self.settings.get("data.share_with") == []:
            cuts.append("classifier")
            route.append("home")
        cut = {"model.low_rank_split": None, "partition.clouds": route, "partition.cuts": cuts}
        return self._train("unsplit", cut)

    def split(self, rank: int, block: int | None = None) -> Run:
        split = {"block": block or self.blocks - 1, "rank": rank}
        return self._train(f"block{split['block']}-rank{rank}", {"model.low_rank_split": split})

    def by_rank(self, ranks: Sequence[int]) -> dict[str, Run]:
        return {"Unsplit": self.unsplit()} | {f"Rank {rank}": self.split(rank) for rank in ranks}

    def changed(self, name: str, settings: Settings) -> "Comparison":
        return replace(self, name=name, settings={**self.settings, **settings})

    def _train(self, variant: str, settings: Settings) -> Run:
        settings = {**UNSLOWED, **self.settings, **settings}
        return self.runs.train(f"{self.name}-{variant}", self.job, settings)


def percent(run: Run, score: str = "accuracy") -> float:
    return 100 * run.summary["eval"][score]


def payload_per_token(run: Run) -> float:
    """The bytes of activations that the compiled program sends up for each token."""
    (rented,) = (cloud for cloud in run.plan["clouds"] if cloud["name"] == "rented")
    largest = run.plan["buckets"][-1]
    activations = (
        tensor["bytes"]
        for tensor in rented["receives"]
        if tensor["phase"] == "forward" and not tensor["reveals"]
    )
    return sum(activations) / (largest["rows"] * largest["lengths"]["sequence"])


def score_section(title: str, runs: dict[str, Run], scores: Sequence[str]) -> Section:
    header = ["Model", *(score.replace("_", " ").capitalize() for score in scores), "Loss"]
    rows = [
        [
            label,
            *(f"{percent(run, score):.1f}" for score in scores),
            f"{run.summary['eval']['loss']:.3f}",
        ]
        for label, run in runs.items()
    ]
    curves = {label: recipes.loss_curve(run) for label, run in runs.items()}
    return Section(
        f"{heading(title, runs['Unsplit'])}{markdown_table(header, rows)}",
        [Panel(title, "Step", "Training loss", curves)],
    )


def heading(title: str, run: Run) -> str:
    plan = run.plan
    return (
        f"## {title}\n\n{plan['job']['model']['source']}, "
        f"{plan['steps']:,} steps of {plan['batch_size']} rows.\n\n"
    )


class Study:
    """Each public method is a part of the command."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._data: Path = arguments.data
        self._ranks: list[int] = arguments.ranks
        self._is_full: bool = arguments.full
        self._runs = Runs(arguments.out, arguments.set)

    def ranks(self) -> Section:
        return score_section("SST-2", self._bert_base().by_rank(self._ranks), ["accuracy"])

    def traffic(self) -> Section:
        brief = {"train.epochs": None, "train.steps": TRAFFIC_STEPS, "data.eval": None}
        base = self._bert_base()
        shared = base.changed("shared", brief).by_rank(self._ranks)
        home = base.changed("home", {**brief, "data.share_with": []}).by_rank(self._ranks)

        def column(runs: dict[str, Run], measure: Callable[[Run], float]) -> list[str]:
            whole, *parts = map(measure, runs.values())
            return [f"{whole:,.0f}", *(f"{part:,.0f} (1/{whole / part:.1f})" for part in parts)]

        def step_bytes(run: Run) -> float:
            return run.summary["wire_bytes_per_step"]

        header = ["Bytes", "Payload of a token", "A step, labels shared", "A step, labels at home"]
        columns = [
            column(shared, payload_per_token),
            column(shared, step_bytes),
            column(home, step_bytes),
        ]
        table = markdown_table(header, zip(shared, *columns, strict=True))
        return Section(heading("Traffic", shared["Unsplit"]) + table)

    def blocks(self) -> Section:
        comparison, rank = self._small("blocks", "glue", self._sst2()), self._ranks[0]
        unsplit = comparison.unsplit()
        blocks = range(1, comparison.blocks + 1)
        scores = {block: percent(comparison.split(rank, block)) for block in blocks}
        table = markdown_table(
            ["Block", *map(str, blocks), "Unsplit"],
            [["Accuracy", *(f"{score:.1f}" for score in [*scores.values(), percent(unsplit)])]],
        )
        title, lines = f"SST-2 by block, at rank {rank}", {"Split": scores}
        panel = Panel(title, "Block", "Accuracy, %", lines, {"Unsplit": percent(unsplit)})
        return Section(heading(title, unsplit) + table, [panel])

    def pair(self) -> Section:
        files = {
            "data.train": data_file(self._data, "xnli/train.en.tsv"),
            "data.eval": data_file(self._data, "xnli/dev.en.tsv"),
        }
        runs = self._small("pair", "glue", files).by_rank(self._ranks)
        return score_section("MultiNLI", runs, ["accuracy"])

    def squad(self) -> Section:
        files = {
            "data.train": data_file(self._data, "squad/train-v1.1.json", "squad/train.json"),
            "data.eval": data_file(self._data, "squad/dev-v1.1.json", "squad/dev.json"),
        }
        runs = self._small("squad", "squad", files).by_rank(self._ranks)
        return score_section("SQuAD", runs, ["exact_match", "f1"])

    def _sst2(self) -> Settings:
        train = data_file(self._data, "sst2/train.tsv")
        if not self._is_full:
            train = recipes.sample_rows(train, SST2_ROWS, self._runs.out)
        return {"data.train": train, "data.eval": data_file(self._data, "sst2/dev.tsv")}

    def _bert_base(self) -> Comparison:
        settings = {**self._sst2(), **({} if self._is_full else SHORTENED)}
        return Comparison("sst2", self._runs, HERE / "glue.toml", settings)

    def _small(self, name: str, job: str, files: Settings) -> Comparison:
        file = HERE / (f"{job}.toml" if self._is_full else f"{job}-small.toml")
        return Comparison(name, self._runs, file, files)


PARTS = {
    part.__name__: part
    for part in (Study.ranks, Study.traffic, Study.blocks, Study.pair, Study.squad)
}


def main() -> None:
    parser = recipes.argument_parser("low-rank-split", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument(
        "--ranks",
        nargs="+",
        type=int,
        default=[8, 16, 32],
        metavar="RANK",
        help="default: 8 16 32; `blocks` takes the first",
    )
    parser.add_argument(
        "--full", action="store_true", help="the published size in every part, with all rows"
    )
    arguments = parser.parse_args()
    study = Study(arguments)
    recipes.report(arguments.out, [PARTS[name](study) for name in arguments.parts])


if __name__ == "__main__":
    recipes.run_command(main)
