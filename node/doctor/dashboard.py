"""Whether the dashboard can be served where `--dashboard` says."""

import socket
from urllib.parse import urlsplit

from dgrpo.node.doctor.findings import Finding, ok
from dgrpo.node.doctor.subject import Subject
from dgrpo.node.errors import InputError


def check_dashboard(subject: Subject, host: str, port: int) -> Finding:
    url_file = subject.plan.home.dashboard_file
    if subject.running and url_file.exists():
        url = url_file.read_text(encoding="utf-8").strip()
        if urlsplit(url).port == port:
            return ok("dashboard", f"the running node serves it at {url}")
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
        # As the server does, so that a stopped node's last connections are not in the way.
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind((host, port))
        except OSError as error:
            raise InputError(f"cannot serve it on port {port} of {host}: {error.strerror}") from None
    return ok("dashboard", f"can serve it on port {port} of {host}")
