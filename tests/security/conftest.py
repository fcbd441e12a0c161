import pytest

from tests.support.certificates import cell_certificates


@pytest.fixture(scope="package")
def ours(tmp_path_factory):
    return cell_certificates(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="package")
def theirs(tmp_path_factory):
    """Those of another cell."""
    return cell_certificates(tmp_path_factory.mktemp("theirs"))
