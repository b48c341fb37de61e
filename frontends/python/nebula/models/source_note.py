"""What a run notes of its models' sources, beside the digest of their weights.

The compiler puts the note into the bundles, the runtime into every checkpoint, and an export holds
the job to it.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from nebula import cache
from nebula.data.tokenizer import tokenizer_folder
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import hub
from nebula.models.source import ModelSource, tokenizer_files
from nebula.models.source_form import SourceForm
from nebula.tasks.preparation import is_text


@dataclass(frozen=True)
class SourceNote:
    seed: int  # which drew the new weights
    commits: dict[str, str] = field(default_factory=dict)  # as `hub.pin` takes them
    # For each model, its `task` and the digests of the `files` that its export will copy.
    models: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, job: Job, sources: Sequence[ModelSource]) -> "SourceNote":
        note = cls(job.train.seed)
        for own, source in zip(job.by_model(), sources, strict=True):
            note.models.append({"task": own.model.task, "files": {}})
            # Whoever compiles an ONNX file for others' prepared data need not have the tokenizer.
            with suppress(InputError):
                note.models[-1]["files"] = _files(own, source)
                if hub.is_huggingface(own) or is_text(own):
                    note.commits.update(hub.commits(own))
        return note

    @classmethod
    def parse(cls, text: str) -> "SourceNote":
        return cls(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    def check(self, job: Job, sources: Sequence[ModelSource]) -> None:
        """Refuses a job whose tasks, configurations or tokenizers are not those of the run."""
        if len(sources) != len(self.models):
            raise job.error("model", f"the run had {len(self.models)} models; give its own job")
        for own, source, noted in zip(job.by_model(), sources, self.models, strict=True):
            if own.model.task != noted["task"]:
                raise own.error(
                    "model.task",
                    f"the run had {noted['task'] or 'no task'}; give the job and --set options "
                    "that it was compiled with",
                )
            then = noted["files"]
            now = _files(own, source) if then else {}
            if changed := sorted(name for name in then | now if then.get(name) != now.get(name)):
                raise own.error(
                    "model.source",
                    f"the model's {changed[0]} has changed since the run began; put back the "
                    "files that the run was compiled with",
                )


def _files(job: Job, source: ModelSource) -> dict[str, str]:
    if not hub.is_huggingface(job):
        files = tokenizer_files(tokenizer_folder(job)) if is_text(job) else []
        return {file.name: cache.file_digest(file) for file in files}
    folder = source.graph.parent
    digests = {file.name: cache.file_digest(file) for file in tokenizer_files(folder)}
    return {"config.json": cache.digest(SourceForm.load(folder).config), **digests}
