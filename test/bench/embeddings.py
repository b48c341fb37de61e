"""Trains an embedding job in Nebula and in sentence-transformers, on the same batches.

    tools/dev bench embeddings examples/embedding/job.toml --out runs/embeddings \\
        --set data.train=es-en/train.tsv --set data.eval=es-en/dev.tsv
"""

import argparse
import json
import subprocess
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses

from nebula import commands
from nebula.data.columns import RowReader
from nebula.tasks import task_of


def read(job, files):
    rows = RowReader(job, task_of(job).usual_columns).rows(files)
    return [[cell.text() for cell in row.text] for row in rows]


def score(label, model, job):
    model.max_seq_length = job.data.max_length
    anchors, positives = map(list, zip(*read(job, job.data.eval), strict=True))
    found = evaluation.TranslationEvaluator(anchors, positives, batch_size=64)(model)
    print(f"{label:24} finds {found['src2trg_accuracy']:.1%} first", flush=True)


def train(model, job):
    settings, pairs = job.settings["train"], read(job, job.data.train)
    if job.settings["model"]["freeze"]:
        model[0].auto_model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), settings["learning_rate"], weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, settings["warmup_steps"], settings["steps"]
    )
    loss, size = losses.MultipleNegativesRankingLoss(model.train()), job.train.batch_size
    for step in range(settings["steps"]):
        columns = zip(*pairs[step * size : (step + 1) * size], strict=True)
        loss([model.preprocess(list(texts)) for texts in columns], None).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip_norm"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands.add_job_arguments(parser)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    job = commands.load_job(arguments).overridden(["train.shuffle=false"])

    model = SentenceTransformer(job.model.source, device="cpu")
    score("The source", model, job)
    train(model, job)
    score("sentence-transformers", model, job)
    subprocess.run(["nebula", "train", *job.arguments(), "--out", arguments.out], check=True)
    score("Nebula", SentenceTransformer(str(arguments.out / "model"), device="cpu"), job)
    print("It reported", json.loads((arguments.out / "summary.json").read_text())["eval"])


if __name__ == "__main__":
    main()
