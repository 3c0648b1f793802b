from tests.checker.conftest import _seeded_on_one_thread  # noqa: F401
