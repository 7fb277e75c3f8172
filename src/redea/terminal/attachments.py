"""The images that a message names."""

import os
import re

from redea.errors import RedeaError
from redea.files import read_regular
from redea.session.messages import Image

_MENTION = re.compile(r'(?:^|\s)@(?:"([^"\n]+)"|(\S+))')
_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")


def attach(text: str, workspace: str) -> tuple[tuple[Image, ...], dict[str, bytes]]:
    """Each `@picture` that exists. The model reads other files itself, under the rules."""
    images, blobs = [], {}
    for name in dict.fromkeys(q or bare.rstrip(".,;:?!)") for q, bare in _MENTION.findall(text)):
        path = os.path.join(workspace, os.path.expanduser(name))
        if name.lower().endswith(_SUFFIXES) and os.path.isfile(path):
            from redea.tools.images import LARGEST_FILE, prepare

            try:
                data, image = prepare(read_regular(path, LARGEST_FILE + 1) or b"")
            except (RedeaError, OSError) as error:
                raise RedeaError(f"Cannot attach {name}: {error}") from None
            images.append(image)
            blobs[image.blob] = data
    return tuple(images), blobs
