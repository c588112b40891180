"""The tree of headers and libraries that is laid out like a CANN installation."""

import sys
from pathlib import Path

_INSTALL_INFO = "ascend_toolkit_install.info"


def home() -> Path:
    """Return the directory that ``ASCEND_HOME_PATH`` should name."""
    # An editable install keeps the sources and the built files in different directories.
    package_dirs = list(sys.modules[__name__.partition(".")[0]].__path__)
    for directory in package_dirs:
        if Path(directory, "cann", _INSTALL_INFO).is_file():
            return Path(directory, "cann").resolve()
    raise FileNotFoundError(
        f"anynpu's headers and libraries are not in {' or '.join(package_dirs)}; "
        "install the package with pip to build them"
    )


def version() -> str:
    """Return the CANN release whose interface the tree follows."""
    return _fields(_INSTALL_INFO)["version"]


def driver_version() -> str:
    """Return the release of the driver that goes with it."""
    return _fields("driver/version.info")["Version"]


def _fields(name: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in (home() / name).read_text().splitlines())
