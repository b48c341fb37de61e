"""Says why the Hugging Face hub did not give a model. Its client buries the cause in a chain."""

import errno
import json
import os
import re
from collections.abc import Iterator

from nebula.errors import InputError
from nebula.job import Job

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_PROXY_VARIABLES = ("https_proxy", "http_proxy", "all_proxy")


def explain(job: Job, revision: str | None, failure: BaseException) -> InputError:
    """`revision` is the one that was asked for: the job's, or the commit that it is pinned to."""
    from huggingface_hub import constants, errors

    chain = list(_chain(failure))
    name = f'"{job.model.source}"'

    def found(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    if found(errors.HFValidationError):
        reason = f"{name} is no folder beside the job, and no name of a hub model; check the path"
    elif found(errors.GatedRepoError):
        reason = f"{name} is gated; accept its terms on its hub page, and run `hf auth login`"
    elif found(errors.RepositoryNotFoundError):
        reason = (
            f"{name} is no folder beside the job, and the Hugging Face hub has no such model; "
            "check the name, or run `hf auth login` for a private one"
        )
    elif found(errors.RevisionNotFoundError) and revision == job.model.revision:
        return job.error("model.revision", f'{name} has no revision "{revision}" on the hub')
    elif found(errors.RevisionNotFoundError):
        reason = (
            f"the run began with commit {revision} of {name}, which the hub no longer has; copy "
            f"that snapshot into {constants.HF_HUB_CACHE} from a machine that has it"
        )
    elif constants.HF_HUB_OFFLINE:
        reason = (
            f"{name} is no folder beside the job and is not fully downloaded, and HF_HUB_OFFLINE "
            "forbids a download; unset it"
        )
    elif disk := [e for e in chain if isinstance(e, OSError) and e.errno in _DISK_ERRORS]:
        reason = (
            f"cannot store {name} in {constants.HF_HUB_CACHE} ({disk[0].strerror}); "
            "make room there, or set HF_HOME to another folder"
        )
    elif answers := [e.response for e in chain if isinstance(e, errors.HfHubHTTPError)]:
        status = f"{answers[0].status_code} {answers[0].reason_phrase}"
        cure = "try again later" if _is_passing(answers[0].status_code) else "check your access"
        reason = f"{constants.ENDPOINT}{_proxy()} answered {status} when asked for {name}; {cure}"
    elif found(json.JSONDecodeError):
        reason = (
            f"{constants.ENDPOINT}{_proxy()} did not answer as a hub does when asked for {name}; "
            "check whether this network wants you to log in first"
        )
    else:
        reason = (
            f"cannot fetch {name} from {constants.ENDPOINT}{_proxy()} ({_first_line(chain[-1])}); "
            f"check the {'proxy' if _proxy() else 'network'}, or give a folder with the model"
        )
    # The address of a proxy or a mirror may hold a password.
    return job.error("model.source", re.sub(r"(?<=://)[^/\s]*@", "", reason))


def _chain(failure: BaseException | None) -> Iterator[BaseException]:
    while failure:
        yield failure
        failure = failure.__cause__


def _is_passing(status: int) -> bool:
    return status == 429 or status >= 500


def _proxy() -> str:
    names = sorted(n for n, value in os.environ.items() if value and n.lower() in _PROXY_VARIABLES)
    return f" through the proxy in {' or '.join(names)}" if names else ""


def _first_line(failure: BaseException) -> str:
    return str(failure).strip().partition("\n")[0] or type(failure).__name__
