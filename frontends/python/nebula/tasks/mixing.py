"""`data.mix`: gives each entry of `data.train` its share of the training rows.

Every row is taken once, and the entries that then fall short are taken again, in whole or in part.
"""

import itertools
from collections.abc import Iterator

from nebula.data.columns import Row
from nebula.data.tally import Tally
from nebula.job import Job
from nebula.tasks import featurizer_of
from nebula.tasks.splits import Splits

_MOST_PASSES = 100


def repeats(job: Job, splits: Splits, tally: Tally) -> Iterator[Row]:
    """The rows to add to one pass over all files. None of them is held out."""
    if featurizer_of(job).is_paired:
        raise job.error("data.mix", "the rows of the two languages pair by number; remove mix")
    flags, remaining = splits.trained_on(), iter(job.data.train)
    entries = []
    for part in job.data.mix or ():
        files = [path for path in itertools.islice(remaining, part["files"]) if path in flags]
        if rows := sum(sum(flags[path]) for path in files):
            entries.append((files, rows, part["weight"]))
    unit = max((rows / weight for _, rows, weight in entries), default=0)
    for files, rows, weight in entries:
        wanted = round(unit * weight)
        if wanted > _MOST_PASSES * rows:
            raise job.error(
                "data.mix",
                f"this mix would take each row of {files[0].name} {wanted / rows:,.0f} times, and "
                f"the limit is {_MOST_PASSES}; give it less weight",
            )
        if wanted > rows:
            tally.remark(
                f"for the mix, each row of {files[0].name} is taken {wanted / rows:.3g} times"
            )
        for left in range(wanted - rows, 0, -rows):
            every = (flag for path in files for flag in flags[path])
            own = itertools.compress(splits.reader.rows(files), every)
            for index, row in enumerate(own):
                # A running text gives its beginning, and a table rows from all over.
                if index < left if row.prose else index * left // rows < (index + 1) * left // rows:
                    yield row
