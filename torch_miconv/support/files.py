"""Files that many processes share."""

import json
import uuid
from pathlib import Path


def write_json(path: Path, data: object) -> None:
    """It appears whole, by a rename, or not at all. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_text(json.dumps(data), encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
