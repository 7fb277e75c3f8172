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
    64,
    "The largest file that is copied into the store. A larger one is held on this machine.",
)
MAX_FILES: Setting[int] = Setting(
    "recording.max_files",
    Annotated[int, Meta(ge=1)],
    200_000,
    "The most files and folders in a recorded workspace, besides a million that git tracks.",
)
MAX_TOTAL_MB: Setting[int] = Setting(
    "recording.max_total_mb",
    Annotated[int, Meta(ge=1)],
    2048,
    "The most that one scan copies into the store. The bulkiest of the rest are held instead.",
)
