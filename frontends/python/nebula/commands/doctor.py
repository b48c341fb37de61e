"""Check this machine's devices and libraries, and a job's files and links.

Each device compiles and trains a tiny model, whose losses are checked. With a job, the devices are
those of its clouds, and each address in it is dialled. What is wrong comes with its remedy, and
makes the exit status 1.

examples:
  nebula doctor
  nebula doctor job.toml --cloud home
"""

import argparse
from collections.abc import Iterator

from rich.text import Text

from nebula import commands, console
from nebula.doctor.finding import Finding, Verdict
from nebula.errors import InputError, NebulaError

_STYLES = {
    Verdict.OK: "green",
    Verdict.ABSENT: "dim",
    Verdict.WARNING: "bold yellow",
    Verdict.FAILED: "bold red",
}


def configure(parser: argparse.ArgumentParser) -> None:
    commands.add_job_arguments(parser, is_optional=True)
    parser.add_argument(
        "--cloud", metavar="NAME", help="this machine is that cloud: check only what it needs"
    )


def run(arguments: argparse.Namespace) -> None:
    if not arguments.job and (arguments.cloud or arguments.overrides):
        raise InputError("--cloud and --set need a job: nebula doctor JOB --cloud NAME")
    failures = 0
    for finding in _findings(arguments):
        verdict = (f"{finding.verdict.value:<8}", _STYLES[finding.verdict])
        console.results.print(Text.assemble(verdict, f"{finding.subject:<12}  {finding.text}"))
        failures += finding.verdict is Verdict.FAILED
    if failures:
        raise NebulaError(f"{failures} check{'s' if failures > 1 else ''} failed")


def _findings(arguments: argparse.Namespace) -> Iterator[Finding]:
    from nebula.doctor import devices, installation, links

    yield (tools := installation.check_tools())
    if tools.verdict is Verdict.FAILED:
        return
    job, cloud = commands.load_job(arguments) if arguments.job else None, arguments.cloud
    names = [each.name for each in job.clouds] if job else []
    if cloud not in (None, *names):
        raise InputError(f'{arguments.job} has no cloud "{cloud}"; it has {", ".join(names)}')
    yield installation.check_packages(None if cloud else job)
    yield installation.check_cache()
    if job:
        yield from installation.check_files(job, cloud)
        yield from devices.check_clouds(job, cloud)
        yield from links.check(job, cloud)
    else:
        yield from devices.check_machine()
