"""Show how a job would run, without running it.

The plan gives the cuts, codecs, schedule and memory, what each cloud sees, and the predicted
step time, beside the alternatives that the planner turned down. A large Hugging Face model is
planned from its config.json alone.

example:
  nebula plan job.toml --set link.0.bandwidth=100Mbit/s
"""

import argparse

from nebula import commands


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser)
    commands.add_data_argument(parser)
    commands.add_fetch_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(arguments: argparse.Namespace) -> None:
    from nebula.inputs import Inputs

    inputs = Inputs(
        commands.load_job(arguments), arguments.data, fetch_weights=arguments.fetch_weights
    )
    print(inputs.plan(*(["--json"] if arguments.json else [])), end="")
