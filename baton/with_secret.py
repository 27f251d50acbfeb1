"""A secret for containers that share a volume: `python -m baton.with_secret FILE COMMAND...`.

It runs COMMAND with BATON_CLUSTER_SECRET read from FILE, which the first to start makes. If the
variables already say how services are to trust each other, it leaves that as it is.

Unless BATON_NATS_SERVER is set, it also reads that from the file named by NATS_URL_FILE, if any.
"""

import os
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


def read_or_make(file: Path) -> str:
    if not file.exists():
        with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as draft:
            draft.write(secrets.token_hex(32).encode())
            os.fsync(draft.fileno())
            with suppress(FileExistsError):  # Of several that start at once, one wins.
                os.link(draft.name, file)
    return file.read_text()


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit("baton.with_secret: give the secret's file, and then a command")
    file, *command = sys.argv[1:]
    given = os.environ.get
    is_settled = given("BATON_CLUSTER_SECRET") or given("BATON_CLUSTER_CA_FILE")
    try:
        if not is_settled and given("BATON_CLUSTER_TRUST") != "insecure":
            os.environ["BATON_CLUSTER_SECRET"] = read_or_make(Path(file))
    except OSError as error:
        sys.exit(f"cannot keep a secret in {file} ({error.strerror}); set BATON_CLUSTER_SECRET")
    if (url_file := given("NATS_URL_FILE")) and "BATON_NATS_SERVER" not in os.environ:
        try:
            os.environ["BATON_NATS_SERVER"] = Path(url_file).read_text().strip()
        except OSError as error:
            sys.exit(
                f"cannot read {url_file} ({error.strerror}); "
                "start Compose's etcd, which makes it, or set BATON_NATS_SERVER"
            )
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
