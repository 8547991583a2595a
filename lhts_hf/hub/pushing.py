"""Uploading a folder to the Hub in one commit, so that a failure leaves the repository as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitInfo,
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCard,
    get_token,
)
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, OfflineModeIsEnabled, RevisionNotFoundError
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .card import CARD_NAME, is_own_writing, name_repository

Token = str | bool | None  # as huggingface_hub takes it: None or True is the one of `hf auth login`
_SAFE = "Your files are unchanged, and it is safe to try again."


def _is_lost_connection(error: Exception) -> bool:
    """Whether the network failed. Classes go by name, since huggingface_hub has changed its HTTP library before."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"TransportError", "ConnectionError", "TimeoutError", "LocalEntryNotFoundError"})


def require_token(repo_id: str, token: Token) -> None:
    if token is False or not (token if isinstance(token, str) else get_token()):
        raise PermissionError(
            f"Pushing to {repo_id} needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN."
        )


@contextmanager
def explaining_hub_errors(repo_id: str, token: Token) -> Iterator[None]:
    """Turn a missing token, a refusal or a lost connection into one error with the remedy."""
    require_token(repo_id, token)
    try:
        yield
    except OfflineModeIsEnabled as error:
        raise ConnectionError(f"Cannot push to {repo_id} in offline mode. Unset HF_HUB_OFFLINE.") from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        said = f": {error.server_message}" if error.server_message else ""
        remedy = "Check the name, and that your token is valid and may write there. " if status < 429 else ""
        raise OSError(f"The Hub refused the push to {repo_id} (HTTP {status}{said}). {remedy}{_SAFE}") from error
    except Exception as error:
        if not _is_lost_connection(error):
            raise
        raise ConnectionError(f"The connection failed while pushing to {repo_id}: {error}. {_SAFE}") from error


def create_repository(api: HfApi, repo_id: str, private: bool | None) -> str:
    """Create the repository if it is new, and return its full id.

    The Hub ignores `private` for one that exists, so a public one is then refused.
    """
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and api.model_info(repo_id).private is False:
        raise PermissionError(
            f"{repo_id} exists and is public, so nothing was uploaded. Make it private on the Hub, or use another name."
        )
    return repo_id


def _has_own_card(api: HfApi, repo_id: str, revision: str | None) -> bool:
    """Whether the repository has a card that a person wrote. A new one, with only metadata, does not count."""
    try:
        path = Path(api.hf_hub_download(repo_id, CARD_NAME, revision=revision))
    except (EntryNotFoundError, RevisionNotFoundError) as error:
        if _is_lost_connection(error):
            raise
        return False
    return is_own_writing(path) and bool(ModelCard.load(path, ignore_metadata_errors=True).text.strip())


def upload(
    folder: Path, repo_id: str, *, private: bool | None = None, token: Token = None, **commit: Any
) -> CommitInfo:
    """Upload every file of `folder`, which is a scratch copy. `commit` holds options of `HfApi.create_commit`.

    `upload_folder` would not do: with Xet it spreads the files over several commits.
    """
    api = HfApi(token=token)
    revision = commit.get("revision")
    card = folder / CARD_NAME
    with explaining_hub_errors(repo_id, token):
        repo_id = create_repository(api, repo_id, private)
        if revision and not revision.startswith("refs/pr") and not commit.get("create_pr"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        if card.exists() and not is_own_writing(card) and _has_own_card(api, repo_id, revision):
            card.unlink()
        if card.exists():
            card.write_bytes(name_repository(card.read_bytes(), repo_id))
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        operations: list[CommitOperation] = [CommitOperationAdd(name, path) for name, path in files.items()]
        if SAFE_WEIGHTS_INDEX_NAME in files and api.file_exists(repo_id, SAFE_WEIGHTS_NAME, revision=revision):
            operations.append(CommitOperationDelete(SAFE_WEIGHTS_NAME))  # it would be loaded in place of the shards
        commit["commit_message"] = commit.get("commit_message") or "Upload model"
        return api.create_commit(repo_id, operations, **commit)
