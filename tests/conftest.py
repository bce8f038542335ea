import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from maskline.modules.environment import tensorflow_environment

os.environ["NO_GCE_CHECK"] = "True"  # or Google's libraries look for a metadata server
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.update(tensorflow_environment())
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The two longest files go first, so that they don't end up in one process, after all the others."""
    items.sort(key=lambda item: item.path.name not in ("test_on_kubeflow.py", "test_on_vertex.py"))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["MASKLINE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
