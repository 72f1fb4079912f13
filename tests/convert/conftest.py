from tests.foreign.conftest import in_an_empty_directory  # noqa: F401
