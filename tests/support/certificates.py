"""Certificates that OpenSSL makes."""

import subprocess
from pathlib import Path

_SCRIPT = Path(__file__).parents[2] / "deploy" / "make-certificates.sh"


def cell_certificates(folder):
    """A folder for each role, and one for a front on loopback."""
    subprocess.run([_SCRIPT, folder], check=True, capture_output=True)
    front = (
        "openssl req -x509 -config /dev/null -newkey rsa:2048 -noenc -keyout front.key -out front.crt "
        "-subj /CN=front -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(front.split(), cwd=folder, check=True, capture_output=True)
    return folder
