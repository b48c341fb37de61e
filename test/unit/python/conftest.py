import functools

import pytest

import nebula.data  # noqa: F401  Settles the C++ library before a test module imports pyarrow.
import text_tasks


@pytest.fixture(scope="session")
def description(tmp_path_factory):
    """Gives a folder with the configuration and tokenizer of a tiny model of a family."""

    @functools.cache
    def of_family(family):
        return text_tasks.write_description(family, tmp_path_factory.mktemp(family))

    return of_family
