"""Standard output, which may be a pipe that has closed or a file on a full disk."""

import errno
import os
import sys

# Ctrl-C also ends the `tee` that a run prints to, a hang-up takes its terminal, and the run must still save.
_READER_IS_GONE = errno.EPIPE, errno.EIO, errno.ECONNRESET


def show(text: str, end: str = "\n") -> bool:
    """Returns False if this found that nobody reads it any more. What the locale cannot spell is escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would try again as it exits.
        if error.errno not in _READER_IS_GONE:
            raise OSError(error.errno, error.strerror, "standard output") from None
        return False
    return True
