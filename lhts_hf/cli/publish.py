"""`lhts publish`."""

import argparse
import tempfile
from pathlib import Path


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def run(argv: list[str]) -> None:
    description = "Check that a folder loads and generates, and upload the model in it to the Hub."
    parser = argparse.ArgumentParser("lhts publish", description=description, allow_abbrev=False)
    parser.add_argument(
        "folder", type=Path, help="An LHTS checkpoint, a diffusion pipeline, or what `lhts export` wrote."
    )
    parser.add_argument("repo_id", help="NAMESPACE/NAME, or NAME for your own namespace.")
    parser.add_argument("--private", action="store_true", help="Create the repository as a private one.")
    parser.add_argument("--dry_run", action="store_true", help="Check and list the files. This needs no token.")
    options = parser.parse_args(argv)
    from huggingface_hub.utils import validate_repo_id

    from ..hub.pushing import require_token, upload
    from ..release.publishing import prepare_release

    validate_repo_id(options.repo_id)
    if not options.dry_run:
        require_token(options.repo_id, None)
    with tempfile.TemporaryDirectory() as temporary:
        release = Path(temporary)
        prepare_release(options.folder, release)
        print(f"{options.folder} loads and generates. The release holds:")
        for name in _files(release):
            print(f"  {name} ({(release / name).stat().st_size:,} bytes)")
        if left := sorted(path.name for path in options.folder.iterdir() if not (release / path.name).exists()):
            print(f"Left out: {', '.join(map(repr, left))}")
        if options.dry_run:
            print(f"Dry run: nothing was uploaded to {options.repo_id}.")
        else:
            print(f"Published: {upload(release, options.repo_id, private=options.private or None).commit_url}")
