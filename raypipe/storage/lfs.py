"""Recognises the few lines of text that Git LFS leaves in place of a file that was not pulled."""

import re

_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n")
POINTER_CAUSE = "it is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"


def is_lfs_pointer(head: bytes) -> bool:
    """Whether a file is a pointer, given its first 64 bytes or more."""
    return bool(_POINTER.match(head))
