from tests.support.collector import receiver  # noqa: F401
