"""Runs Python in a network namespace that has only loopback, where the system allows one."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SET_FLAGS, _UP = 0x8914, 1


def isolated(*arguments):
    """The command that runs Python with these arguments."""
    allowed = shutil.which("unshare") and not subprocess.call([*_UNSHARE, "true"])
    return [*([*_UNSHARE, sys.executable, __file__] if allowed else [sys.executable]), *arguments]


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
