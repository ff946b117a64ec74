"""Files from the Hugging Face hub, which is contacted only for what is not cached."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core.errors import FeatureStoreError, NotFoundError
from ..system.environment import environment


def download(hub_id: str, file_names: tuple[str, ...], gated: bool = False) -> Path:
    """The first of these files that the repository has."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, pinned = hub_id.partition("@")
    revision = pinned or None
    try:
        for file_name in file_names:
            if isinstance(cached := try_to_load_from_cache(repository, file_name, revision=revision), str):
                return Path(cached)
        for file_name in file_names:
            try:
                with _without_telemetry():
                    return Path(hf_hub_download(repository, file_name, revision=revision))
            except errors.RemoteEntryNotFoundError:
                continue
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        if not gated and not isinstance(error, errors.GatedRepoError):
            cause = str(error).strip().splitlines()[0]
            raise FeatureStoreError(
                f"Cannot download {repository} ({cause}). Check its name and the network, or give "
                "--weights FILE."
            ) from error
        raise FeatureStoreError(
            f"{repository} is gated, and could not be downloaded. To get it:\n"
            f"  1. Ask for access at https://huggingface.co/{repository}\n"
            "  2. Once it is granted, run `hf auth login` here, or set HF_TOKEN.\n"
            f"Without a network, download {file_names[0]} elsewhere and give it with --weights."
        ) from error
    raise NotFoundError(f"{repository} has no {' or '.join(file_names)}.")


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """The hub's client reads its setting as it is imported, which may have been long ago."""
    from huggingface_hub import constants

    before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        with environment(HF_HUB_DISABLE_TELEMETRY="1"):
            yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before
