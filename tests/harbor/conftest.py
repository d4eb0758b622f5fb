import pytest

from devkit.images import busybox_root, pack_sif
from devkit.tasks import with_files, write_folder
from r2e_release.runtime.architecture import host_architecture
from r2e_release.runtime.files import sha256_file
from r2e_release.runtime.route import Image


@pytest.fixture(scope="session")
def image_with():
    """Makes a busybox image that holds some files, and gives its folder and its record."""

    def make(folder, files, **defaults):
        busybox_root(folder / "root")
        write_folder(folder, {"root": with_files({}, files)})
        pack_sif(folder / "root", folder / "small.sif")
        digest = sha256_file(folder / "small.sif")
        return folder, Image("small.sif", digest, digest, host_architecture(), **defaults)

    return make
