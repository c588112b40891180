import pytest
from acl_device import Device
from acl_library import library


@pytest.fixture
def acl():
    return library()


@pytest.fixture
def acl_device():
    with Device() as device:
        yield device
