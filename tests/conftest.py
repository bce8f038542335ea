import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from maskline.modules.environment import tensorflow_environment

os.environ["NO_GCE_CHECK"] = "True"  # or Google's libraries look for a metadata server
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # and so would Amazon's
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


# They go first, so that none is left running alone at the end.
LONGEST = [
    "release_story",
    "on_kubeflow",
    "on_vertex",
    "releases",
    "training",
    "spine",
    "upgrade",
    "installed",
    "launcher",
    "loop",
]


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "end_to_end":
            item.add_marker("integration")
    rank = {f"test_{name}": at for at, name in enumerate(LONGEST)}
    items.sort(key=lambda item: (rank.get(item.path.stem, len(rank)), not item.get_closest_marker("integration")))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["MASKLINE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
