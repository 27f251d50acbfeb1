"""Programs that a test needs, from Debian's packages."""

import os
import shutil
import subprocess

import pytest


def require_programs(packages):
    """`packages` names a program of each. Skips the test without them."""

    def missing():
        return [package for package, program in packages.items() if not shutil.which(program)]

    if not missing():
        return
    if not (shutil.which("apt-get") and os.geteuid() == 0):
        pytest.skip(f"installing {', '.join(missing())} takes apt-get and root")
    apt = ["apt-get", "-q", "-oDPkg::Lock::Timeout=60"]
    # One broken source fails an update, though the others may have the package.
    subprocess.run([*apt, "update"], check=False)
    install = subprocess.run(
        [*apt, "install", "-y", "--no-install-recommends", *missing()],
        env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
        stderr=subprocess.PIPE,
        text=True,
    )
    if missing():
        pytest.skip(f"apt-get did not install {', '.join(missing())}: {install.stderr.strip()}")
