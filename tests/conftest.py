import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from r2e_release.runtime.files import remove

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def shared_folder():
    """A folder that a second user can reach and write, unlike `tmp_path`."""
    folder = Path(tempfile.mkdtemp(prefix="r2e-test-"))
    folder.chmod(0o777)
    yield folder
    remove(folder)
