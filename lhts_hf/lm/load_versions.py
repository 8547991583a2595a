"""The version check of every stored format. It is here because a checkpoint's own code needs it too."""


def check_version(found: object, newest: int, source: object) -> None:
    """Refuse `source`, a file or a description of one, unless this release can read its format version."""
    if not isinstance(found, int) or found > newest:
        raise ValueError(
            f"{source} has format version {found!r}, and this lhts_hf reads up to {newest}. Upgrade lhts_hf."
        )
