"""Compares ABNet's BLEU and step time in one cloud, and in two under each codec.

parts:
  time     finds the link on which an uncompressed step takes seven times as long as unslowed, and
           times a few steps of each variant on it. It needs a quiet machine
  quality  trains each variant on an unslowed link, and translates the test set
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import recipes
import several_models as jobs
import small_models
from recipes import Panel, Record, Run, Runs, Section, Settings, data_file, markdown_table

from nebula import cache, console

HERE = Path(__file__).parent
LAYERS = 2
TOKENS = {"es": 8000, "en": 3000}
SLOWDOWN = 7
SAMPLES = 8
CODECS = {
    "uncompressed": ("none", "none"),
    "fp16": ("fp16", "fp16"),
    "svd0.6": ("fp16(svd(0.6))", "int8"),
    "svd0.2": ("fp16(svd(0.2))", "int8"),
    "auto": ("auto", "auto"),
}
VARIANTS = ["one-cloud", *CODECS, "scratch"]


@dataclass(frozen=True)
class Job:
    file: Path
    settings: Settings

    def changed(self, settings: Settings) -> "Job":
        return Job(self.file, {**self.settings, **settings})


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.runs = Runs(arguments.out, arguments.set)
        self._tables = jobs.read(HERE / "small.toml")
        self._train = data_file(arguments.data, "es-en/train.tsv")
        self._test = data_file(arguments.data, "es-en/test.tsv")
        self.bandwidth: str = self._tables["link"][0]["bandwidth"]

    def find_link(self) -> Run:
        """Sets the bandwidth, and returns the unslowed run."""
        unslowed = self._time("unslowed", self._two_clouds(*CODECS["uncompressed"]))
        wanted = SLOWDOWN * jobs.step_seconds(unslowed)
        # Each way carries half of the bytes.
        bits = 4 * unslowed.summary["wire_bytes_per_step"] / wanted
        for _ in range(2):
            self.bandwidth = f"{bits / 1e6:.2f}Mbit/s"
            bits *= jobs.step_seconds(self.time("uncompressed")) / wanted
        self.bandwidth = f"{bits / 1e6:.2f}Mbit/s"
        return unslowed

    def time(self, variant: str) -> Run:
        if variant in CODECS:
            return self._time(variant, self._slowed(variant))
        return self._time(
            variant, self._one_cloud(2) if variant == "one-cloud" else self._scratch(2)
        )

    def train(self, variant: str) -> Run:
        if variant in CODECS:
            job = self._two_clouds(*self.codecs(variant))
        elif variant == "one-cloud":
            job = self._one_cloud(1)
        else:
            job = self._scratch(1).changed({"train.steps": self._steps_in_equal_time()})
        name = "-".join(self.codecs(variant)) if variant == "auto" else variant
        return self.runs.train(name, job.file, job.settings, keep_model=variant == "one-cloud")

    def codecs(self, variant: str) -> tuple[str, str]:
        """`auto` means what the planner chooses for the slow link."""
        if variant != "auto":
            return CODECS[variant]
        (link,) = self._plan("auto", self._slowed("auto"))["links"]
        return link["forward"], link["backward"]

    def samples(self) -> str:
        def translate() -> Record:
            rows = recipes.sample_rows(self._test, SAMPLES, self.runs.out)
            arguments = self.runs.arguments(job.file, job.settings)
            printed = recipes.nebula("predict", *arguments, run.folder, "--input", rows)
            sides = [small_models.read_texts({rows: [language]}) for language in TOKENS]
            outputs = [json.loads(line)["text"] for line in printed.splitlines()]
            return {"rows": list(zip(*sides, outputs, strict=True))}

        job, run = self._one_cloud(1), self.train("one-cloud")
        rows = self.runs.keep("samples", run.folder.name, translate)["rows"]
        return markdown_table(["Source", "Reference", "ABNet in one cloud"], rows)

    @cached_property
    def _files(self) -> Settings:
        settings: dict[str, object] = {}
        for model in self._tables["model"]:
            language = model["data"]
            with console.working(f"Cutting down the {model['name']}"):
                settings[f"model.{model['name']}.source"] = small_models.shrink(
                    model["source"], LAYERS, {self._train: [language]}, TOKENS[language]
                )
            settings |= {f"data.{language}.train": self._train, f"data.{language}.eval": self._test}
        return settings

    def _job(self, name: str, tables: jobs.Tables, settings: Settings) -> Job:
        return Job(jobs.write(tables, self.runs.out / f"{name}.toml"), settings)

    def _one_cloud(self, threads: int) -> Job:
        job = self._job("one-cloud", jobs.in_one_cloud(self._tables), self._files)
        return job.changed({"cloud.all.threads": threads})

    def _two_clouds(self, forward: str, backward: str) -> Job:
        job = self._job("two-clouds", jobs.unslowed(self._tables), self._files)
        return job.changed({"link.0.forward": forward, "link.0.backward": backward})

    def _slowed(self, variant: str) -> Job:
        link = {"link.0.bandwidth": self.bandwidth, "link.0.rtt": self._tables["link"][0]["rtt"]}
        return self._two_clouds(*CODECS[variant]).changed(link)

    def _scratch(self, threads: int) -> Job:
        """A plain Transformer with the two models' depth and width, and one vocabulary."""
        (source,) = {model["source"] for model in self._tables["model"]}
        like = small_models.shrink(source, LAYERS, {self._train: list(TOKENS)}, TOKENS["es"])
        folder = cache.entry("transformers", like, lambda out: _describe_transformer(like, out))
        tables = {
            "model": {"source": folder, "task": "seq2seq", "init": "random"},
            "data": {
                "eval": self._test.name,
                "text": "es",
                "label": "en",
                "max_length": self._tables["data"][0]["max_length"],
            },
            "train": self._tables["train"] | {"learning_rate": 7e-4},
        }
        files = {"data.train": self._train, "data.eval": self._test}
        return self._job("scratch", tables, {**files, "cloud.local.threads": threads})

    def _steps_in_equal_time(self) -> int:
        """By the planner's times at a nominal speed, so that a busy machine gives the same."""
        abnet = self._plan("one-cloud", self._one_cloud(1).changed({"cloud.all.speed": 1}))
        scratch = self._plan("scratch", self._scratch(1).changed({"cloud.local.speed": 1}))
        seconds = abnet["steps"] * abnet["predicted_seconds_per_step"]
        return max(1, round(seconds / scratch["predicted_seconds_per_step"]))

    def _plan(self, name: str, job: Job) -> Record:
        def plan() -> Record:
            arguments = self.runs.arguments(job.file, job.settings)
            return json.loads(recipes.nebula("plan", *arguments, "--json"))

        return self.runs.keep(f"plan-{name}", [job.file, job.settings], plan)

    def _time(self, name: str, job: Job) -> Run:
        unscored = {key: None for key in job.settings if key.endswith(".eval")}
        return self.runs.train(f"time-{name}", job.file, {**job.settings, **unscored, **jobs.BRIEF})


def _describe_transformer(like: Path, out: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(like)
    bert = transformers.AutoConfig.from_pretrained(like)
    sizes = {
        "layers": bert.num_hidden_layers,
        "attention_heads": bert.num_attention_heads,
        "ffn_dim": bert.intermediate_size,
    }
    transformers.BartConfig(
        vocab_size=len(tokenizer),
        d_model=bert.hidden_size,
        max_position_embeddings=bert.max_position_embeddings,
        **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
    ).save_pretrained(out)
    tokenizer.save_pretrained(out)


def label(variant: str, codecs: tuple[str, str] | None) -> str:
    if not codecs:
        return {"one-cloud": "One cloud", "scratch": "A Transformer from scratch"}[variant]
    return f"{'`auto`: ' * (variant == 'auto')}`{codecs[0]}`, back `{codecs[1]}`"


def time_section(study: Study, variants: Sequence[str]) -> Section:
    unslowed = study.find_link()
    slowest = jobs.step_seconds(study.time("uncompressed"))

    def row(name: str, run: Run) -> list[str]:
        seconds, sent = jobs.step_seconds(run), run.summary["wire_bytes_per_step"]
        return [name, f"{seconds:.3f}", f"{seconds / slowest:.0%}", f"{sent:,.0f}"]

    rows = [row("Two clouds, unslowed", unslowed)]
    for variant in variants:
        run = study.time(variant)
        codecs = [(link["forward"], link["backward"]) for link in run.plan["links"]]
        rows.append(row(label(variant, codecs[0] if codecs else None), run))
    return Section(
        f"## Step time\n\nThe link has {study.bandwidth}. Each variant has two threads in all.\n\n"
        + markdown_table(["Variant", "Seconds", "Against uncompressed", "Bytes"], rows)
    )


def quality_section(study: Study, variants: Sequence[str]) -> Section:
    runs = {}
    for variant in variants:
        codecs = study.codecs(variant) if variant in CODECS else None
        runs[label(variant, codecs)] = study.train(variant)
    first = next(iter(runs.values())).summary["eval"]["bleu"]
    rows = []
    for name, run in runs.items():
        scores = run.summary["eval"]
        change = f"{scores['bleu'] / first - 1:+.1%}" if first else ""
        rows.append(
            [
                name,
                run.summary["steps"],
                f"{scores['bleu']:.2f}",
                change,
                f"{scores['chrf']:.2f}",
                f"{scores['loss']:.3f}",
            ]
        )
    header = ["Variant", "Steps", "BLEU", "Against the first", "chrF", "Test loss"]
    curves = {name.replace("`", ""): recipes.loss_curve(run) for name, run in runs.items()}
    return Section(
        f"## Quality\n\n{markdown_table(header, rows)}",
        [Panel("Spanish to English", "Step", "Training loss", curves)],
    )


def main() -> None:
    parser = recipes.argument_parser("abnet", __doc__)
    parts = ["time", "quality"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: both")
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, default=VARIANTS, help="default: all"
    )
    arguments = parser.parse_args()
    study, variants = Study(arguments), arguments.variants
    sections = []
    if "time" in arguments.parts:
        sections.append(time_section(study, variants))
    if "quality" in arguments.parts:
        sections.append(quality_section(study, variants))
        if "one-cloud" in variants:
            sections.append(Section(f"## Samples\n\n{study.samples()}"))
    recipes.report(arguments.out, sections)


if __name__ == "__main__":
    recipes.run_command(main)
