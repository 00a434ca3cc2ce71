"""The sizes that the format fixes, and the most that the engine accepts. See docs/limits.md."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

PAGE = 4096
ID_BYTES = 16
FRAME_PAGES = 16
PACK_SLOTS = 8192
SEGMENT_SHIFT = 12
SEGMENT_PAGES = 1 << SEGMENT_SHIFT
WINDOW_SHIFT = 5
WINDOW_PAGES = 1 << WINDOW_SHIFT
"""The room that a root gives each segment. The longest encoding of one takes 24 pages."""

MAX_IMAGE_BYTES = 4096 * GIB
MAX_IMAGES = 64
MAX_NAME_BYTES = 200
MAX_LABEL_BYTES = 64 * KIB
MAX_RECORD_BYTES = MIB
MAX_OBJECT_BYTES = 256 * MIB
MAX_FORK_BRANCHES = 1000
MAX_ABANDONED = 1000
MAX_STAGED = 256
MAX_WORKING_SET_PAGES = 4 * MIB
MAX_BUNDLE_PAGES = 48 * KIB


def page_count(size: int) -> int:
    return -(-size // PAGE)
