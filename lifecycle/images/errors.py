"""What can go wrong while a guest's parts are made."""


class ImageError(Exception):
    """A kernel, initrd or root file system could not be made. The message says why."""


class MissingTool(ImageError):
    """The host lacks a program. The message says what to install."""
