"""Compares ELECTRA pre-training in one cloud and in several, and scores the result on XNLI.

parts:
  link     throughput over the job's slow links, against unslowed ones
  pair     one generator and the discriminator in two clouds, against one cloud
  replica  the speed-up from a second replica
  npu      a few steps with the discriminator on the NPU backend, through OpenVINO's CPU device
  curves   the losses of one cloud and of several, and the bytes that a token takes
  xnli     accuracy in four languages after fine-tuning in English, before and after pre-training

The first three are timed, and need a quiet machine.
"""

import argparse
import json
import os
from functools import cached_property
from pathlib import Path

import recipes
import several_models as jobs
import small_models
from recipes import Panel, Record, Run, Runs, Section, Settings, data_file, markdown_table

from nebula import console
from nebula import job as nebula_job
from nebula.tasks.preparation import prepare_cached

HERE = Path(__file__).parent
LAYERS = {"electra-generator": 2, "electra-discriminator": 3}
TOKENS = 16_000
LANGUAGES = ("en", "es", "de", "zh")
NPU_STEPS = 8


class Study:
    """Each public method is a part of the command."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._data: Path = arguments.data
        self._runs = Runs(arguments.out, arguments.set)
        self._tables = jobs.read(HERE / "small.toml")

    def link(self) -> Section:
        slow = self._tables["link"][0]
        variants = {
            "Unslowed": jobs.unslowed(self._tables),
            f"{slow['bandwidth']}, {slow['rtt']}": self._tables,
        }
        return self._throughput("link", "Four generators and the discriminator", variants)

    def pair(self) -> Section:
        pair = jobs.with_only(self._tables, ["english"])
        variants = {
            "One cloud of two threads": jobs.in_one_cloud(pair, threads=2),
            "Two clouds of one thread, on the slow link": pair,
        }
        return self._throughput("pair", "One generator and the discriminator", variants)

    def replica(self) -> Section:
        pair = jobs.with_only(self._tables, ["english"])
        title = "One generator and the discriminator in one cloud"
        if len(os.sched_getaffinity(0)) < 2:
            return Section(f"## {title}\n\nA second replica needs a second core.\n")
        variants = {
            name: jobs.in_one_cloud(pair, threads=1, replicas=count)
            for count, name in enumerate(["One replica", "Two replicas"], 1)
        }
        return self._throughput("replica", title, variants)

    def npu(self) -> Section:
        tables, brief = jobs.unslowed(self._tables), {"train.steps": NPU_STEPS}
        on_npu = {"cloud.hub.device": "npu", "cloud.hub.npu_target": "CPU"}
        runs = {
            "CPU backend": self._train("cpu", tables, brief),
            "NPU backend": self._train("npu", tables, brief | on_npu),
        }
        rows = [
            [name, *(f"{step['loss']:.5f}" for step in run.steps)] for name, run in runs.items()
        ]
        table = markdown_table(
            ["Step", *(str(step["step"]) for step in runs["CPU backend"].steps)], rows
        )
        return Section(f"## The discriminator's loss by backend\n\n{table}")

    def curves(self) -> Section:
        several = self._pretrained()
        one = self._train("one-cloud", jobs.in_one_cloud(self._tables, threads=1))
        runs = {"Several clouds": several, "One cloud": one}
        curves = {name: recipes.loss_curve(run, 20) for name, run in runs.items()}
        shown = list(curves["One cloud"])[::-4][::-1]
        rows = [[name, *(f"{curve[step]:.4f}" for step in shown)] for name, curve in curves.items()]
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(one.steps, several.steps, strict=True))
        sent, tokens = several.summary["wire_bytes_per_step"], self._tokens_per_step(several)
        text = (
            f"## The discriminator's loss\n\n{markdown_table(['Step', *map(str, shown)], rows)}\n"
            f"The two differ by at most {gap:.2g} in any step. A step of {tokens:,.0f} tokens "
            f"sends {sent:,.0f} bytes in all: {sent / tokens:.1f} for each token.\n"
        )
        generators = {
            model["name"]: recipes.loss_curve(jobs.RunOfModel(several.folder, model["name"]), 20)
            for model in self._tables["model"][:-1]
        }
        return Section(
            text,
            [
                Panel("Discriminator", "Step", "Training loss", curves),
                Panel("Generators", "Step", "Training loss", generators),
            ],
        )

    def xnli(self) -> Section:
        sources = {
            "Before": self._sources["electra-discriminator"],
            "After": self._pretrained().folder / "model",
        }
        rows = []
        for name, source in sources.items():
            scores = self._fine_tune(name.lower(), source)
            rows.append([name, *(f"{100 * s:.1f}" for s in [*scores, sum(scores) / len(scores)])])
        table = markdown_table(["Pre-training", *LANGUAGES, "Mean"], rows)
        return Section(f"## XNLI accuracy after fine-tuning in English\n\n{table}")

    @cached_property
    def _sources(self) -> dict[str, Path]:
        """For each task, its model cut down. The vocabulary covers XNLI's texts too."""
        texts = {
            data_file(self._data, data["train"]): data.get("text", ["text"])
            for data in self._tables["data"]
        }
        for name in ["train.en", *(f"dev.{language}" for language in LANGUAGES)]:
            texts[data_file(self._data, f"xnli/{name}.tsv")] = ["premise", "hypothesis"]
        sources = {model["task"]: model["source"] for model in self._tables["model"]}
        with console.working("Cutting down the models"):
            return {
                task: small_models.shrink(source, LAYERS[task], texts, TOKENS)
                for task, source in sources.items()
            }

    def _job(self, name: str, tables: jobs.Tables) -> tuple[Path, Settings]:
        sources = {f"model.{m['name']}.source": self._sources[m["task"]] for m in tables["model"]}
        files = {f"data.{d['name']}.train": self._data / d["train"] for d in tables["data"]}
        return jobs.write(tables, self._runs.out / f"{name}.toml"), sources | files

    def _train(self, name: str, tables: jobs.Tables, settings: Settings | None = None) -> Run:
        file, own = self._job(name, tables)
        return self._runs.train(name, file, {**own, **(settings or {})})

    def _pretrained(self) -> Run:
        job = self._job("several-clouds", jobs.unslowed(self._tables))
        return self._runs.train("several-clouds", *job, keep_model=True)

    def _throughput(self, part: str, title: str, variants: dict[str, jobs.Tables]) -> Section:
        seconds = {
            name: jobs.step_seconds(self._train(f"time-{part}-{index}", tables, jobs.BRIEF))
            for index, (name, tables) in enumerate(variants.items())
        }
        first = next(iter(seconds.values()))
        rows = [[name, f"{value:.3f}", f"{first / value:.1%}"] for name, value in seconds.items()]
        return Section(
            f"## {title}\n\n{markdown_table(['', 'Seconds a step', 'Throughput'], rows)}"
        )

    def _tokens_per_step(self, run: Run) -> float:
        """Each generator's rows times the mean length of its corpus, without padding."""
        file, settings = self._job("several-clouds", jobs.unslowed(self._tables))
        job = nebula_job.load(file, [*recipes.overrides(settings), *self._runs.overrides])
        rows = {model["name"]: model["batch_size"] for model in run.plan["models"]}
        total = 0.0
        for owner in job.by_data_set():
            split = prepare_cached(owner).splits["train"]
            tokens = sum(int(length) * n for length, n in split["lengths"]["sequence"].items())
            total += rows[owner.model.name] * tokens / split["rows"]
        return total

    def _fine_tune(self, name: str, source: Path) -> list[float]:
        # The user's --set is meant for pre-training.
        runs, job = Runs(self._runs.out), HERE / "xnli.toml"
        settings = {"model.source": source, "data.train": self._data / "xnli/train.en.tsv"}
        run = runs.train(f"xnli-{name}", job, {**settings, "data.eval": None}, keep_model=True)

        def accuracy(file: Path) -> float:
            def score() -> Record:
                arguments = runs.arguments(job, {**settings, "data.eval": file})
                return json.loads(recipes.nebula("eval", *arguments, run.folder, "--json"))

            return runs.keep(f"xnli-{name}", [run.folder.name, file], score)["accuracy"]

        return [accuracy(self._data / f"xnli/dev.{language}.tsv") for language in LANGUAGES]


PARTS = {
    part.__name__: part
    for part in (Study.link, Study.pair, Study.replica, Study.npu, Study.curves, Study.xnli)
}


def main() -> None:
    parser = recipes.argument_parser("electra", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    arguments = parser.parse_args()
    study = Study(arguments)
    recipes.report(arguments.out, [PARTS[name](study) for name in arguments.parts])


if __name__ == "__main__":
    recipes.run_command(main)
