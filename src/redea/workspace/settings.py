"""The settings that limit recording. An untrusted project can change none of them."""

from typing import Annotated

from msgspec import Meta

from redea.settings.declare import Setting

LARGEST_FILE_MB = 256

ENABLED: Setting[bool] = Setting(
    "recording.enabled",
    bool,
    True,
    "Record the files that each call changes. Without it, files cannot be rewound.",
)
MAX_FILE_MB: Setting[int] = Setting(
    "recording.max_file_mb",
    Annotated[int, Meta(ge=1, le=LARGEST_FILE_MB)],
    8,
    "The largest file whose bytes are kept. A change to a larger one is listed, but is for good.",
)
MAX_FILES: Setting[int] = Setting(
    "recording.max_files",
    Annotated[int, Meta(ge=1)],
    200_000,
    "The most files and folders that a recorded workspace may have. An ignored folder is one.",
)
MAX_TOTAL_MB: Setting[int] = Setting(
    "recording.max_total_mb",
    Annotated[int, Meta(ge=1)],
    2048,
    "The most that the kept files of a recorded workspace may add up to.",
)
