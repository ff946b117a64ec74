"""Where a store lies: a folder, or an S3 prefix. Credentials stay in the environment."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128

from ..core.errors import FeatureStoreError, UsageError, brief
from ..core.schema import new_revision

if TYPE_CHECKING:
    from obstore.store import LocalStore, S3Store

Location = str | os.PathLike[str]
Root = Path | str
"""A checked location: an absolute folder, or text of the form s3://bucket/prefix."""


def store_root(location: Location) -> Root:
    text = os.fspath(location)
    if not re.match(r"\w[\w+]+:/", text):
        return Path(text).expanduser().resolve()
    if not re.fullmatch(r"s3://[\w.-]+(/[\w./-]*)?", text):
        # The text is not repeated, since it may hold a secret.
        raise UsageError(
            "A store is a folder, or s3://BUCKET/PREFIX of letters, digits, dots, dashes and underscores. "
            "Credentials go in the environment."
        )
    return text.rstrip("/")


def storage_options(root: Root) -> dict[str, str] | None:
    """Complete and explicit, because an S3 client that lacks anything asks a cloud metadata address."""
    if isinstance(root, Path):
        return None
    variable = os.environ.get
    endpoint = variable("AWS_ENDPOINT_URL") or variable("AWS_ENDPOINT")
    required = {
        "aws_access_key_id": variable("AWS_ACCESS_KEY_ID"),
        "aws_secret_access_key": variable("AWS_SECRET_ACCESS_KEY"),
        "aws_region": variable("AWS_REGION") or variable("AWS_DEFAULT_REGION") or (endpoint and "us-east-1"),
    }
    if missing := [name.upper() for name, value in required.items() if not value]:
        raise FeatureStoreError(
            f"{root} needs {', '.join(missing)} in the environment. From a profile or a role, "
            "`aws configure export-credentials --format env` prints the keys."
        )
    optional = {
        "aws_session_token": variable("AWS_SESSION_TOKEN"),
        "aws_endpoint": endpoint,
        "allow_http": "true" if endpoint and endpoint.startswith("http://") else None,
    }
    return {name: value for name, value in (required | optional).items() if value}


def files_of(root: Root) -> "LocalStore | S3Store":
    """The store's files, for what Lance does not do itself."""
    from obstore.store import LocalStore, S3Store

    if isinstance(root, Path):
        return LocalStore(root)
    config: Any = storage_options(root)
    allow_http = bool(config.pop("allow_http", False))
    return S3Store.from_url(
        root, config=config, client_options={"allow_http": allow_http}, retry_config={"max_retries": 3}
    )


def read_file(root: Root, path: str) -> bytes:
    if isinstance(root, Path):
        return (root / path).read_bytes()
    return bytes(files_of(root).get(path).bytes())


def file_checksum(root: Root, path: str) -> str:
    """Over a file's bytes. A damaged footer can make Lance abort the process, so this is checked first."""
    digest = xxh3_128()
    for chunk in files_of(root).get(path):
        digest.update(chunk)
    return digest.hexdigest()


def list_folder(root: Root, folder: str = "") -> list[str]:
    """The names directly inside a folder of the store; none if it does not exist."""
    if isinstance(root, Path):
        return os.listdir(root / folder) if (root / folder).is_dir() else []  # noqa: PTH208
    from obstore.exceptions import BaseError

    try:
        found = files_of(root).list_with_delimiter(folder or None)
    except (BaseError, OSError) as error:
        raise FeatureStoreError(
            f"Cannot list {root}. Check the bucket and the keys: {brief(error)}"
        ) from None
    return [
        path.rpartition("/")[2]
        for path in [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
    ]


def require_atomic_commits(root: Root) -> None:
    """A commit creates a file only if it is absent. Where that does not hold, writers would lose slides."""
    from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

    problem, probe = "it let one file be created twice", f"_probe-{new_revision()}"
    try:
        if isinstance(root, Path):
            root.mkdir(parents=True, exist_ok=True)
        files = files_of(root)
        files.put(probe, b"1", mode="create")
        try:
            files.put(probe, b"2", mode="create")
        except (AlreadyExistsError, PreconditionError):
            return
        finally:
            files.delete(probe)
    except (BaseError, OSError) as error:
        problem = brief(error)
    raise FeatureStoreError(
        f"{root} cannot hold a store: {problem}. It must be writable, have room, and commit atomically, as "
        "a file system with hard links or an S3 server with conditional writes does."
    )
