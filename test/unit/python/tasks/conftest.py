import pytest

from nebula.tasks import preparation
from text_tasks import FAMILY_OF_TASK, make_job, write_records


@pytest.fixture
def job_for(tmp_path, description):
    """Gives a job for a task and its records. Paths in their place are taken as they are."""

    def make(task, train, evaluation=None, source=None, **keys):
        files = [
            write_records(tmp_path / f"{name}.jsonl", rows) if isinstance(rows, list) else rows
            for name, rows in (("train", train), ("eval", evaluation))
        ]
        return make_job(source or description(FAMILY_OF_TASK[task]), task, *files, **keys)

    return make


@pytest.fixture
def prepared(job_for):
    return lambda *arguments, **keys: preparation.prepare_cached(job_for(*arguments, **keys))
