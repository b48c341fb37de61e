"""A minimal Debian 12 in a folder, with its own mounts and processes."""

import os
import shlex
import shutil
import ssl
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

SECURITY = "deb http://security.debian.org/debian-security bookworm-security main\n"
# Those that make pip, requests and httpx trust what this machine trusts.
CERTIFICATE_VARIABLES = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE")
# The locale is part of ccache's keys.
KEPT_PREFIXES = ("HF_HUB_", "LANG", "LC_")


def call(*command, status=0, **options):
    """Without the checkout's tools and Python package."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NEBULA_", "PYTHON"))}
    result = subprocess.run(command, capture_output=True, text=True, env=inherited, **options)
    assert result.returncode == status, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout + result.stderr


@dataclass
class FreshDebian:
    root: Path
    environment: dict = field(default_factory=dict)
    shared: dict = field(default_factory=lambda: {"/dev": "/dev", "/sys": "/sys"})

    @classmethod
    def create(cls, root):
        if os.geteuid() != 0 or not shutil.which("debootstrap"):
            pytest.skip("a fresh root takes root and debootstrap")
        root.chmod(0o755)
        call("debootstrap", "--variant=minbase", "bookworm", root)
        with (root / "etc/apt/sources.list").open("a") as sources:
            sources.write(SECURITY)
        (root / "etc/hosts").write_text(Path("/etc/hosts").read_text())
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "certificates.pem")
        environment = {k: v for k, v in os.environ.items() if k.startswith(KEPT_PREFIXES)}
        environment |= dict.fromkeys(CERTIFICATE_VARIABLES, "/certificates.pem")
        return cls(root, environment | {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root"})

    def path(self, inside):
        return self.root / Path(inside).relative_to("/")

    def run(self, script, folder):
        for inside in ("/old-root", *self.shared):
            self.path(inside).mkdir(parents=True, exist_ok=True)
        variables = [f"{key}={value}" for key, value in self.environment.items()]
        steps = [
            ["mount", "--bind", self.root, self.root],
            *(["mount", "--rbind", ours, self.path(to)] for to, ours in self.shared.items()),
            ["mount", "-t", "proc", "proc", self.path("/proc")],
            ["pivot_root", self.root, self.path("/old-root")],
            ["umount", "--lazy", "/old-root"],
            ["cd", folder],
            ["env", "-i", *variables, "sh", "-ec", script],
        ]
        lines = "\n".join(shlex.join(map(str, step)) for step in steps)
        return call("unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", lines)
