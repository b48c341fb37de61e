"""A cable with a real delay, for kernels without netem. It joins a TUN device in each of two
network namespaces, and holds every packet back.

    python delay_line.py SECONDS NAMESPACE NAMESPACE
"""

import ctypes
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from pathlib import Path

INTERFACE = b"wan"
TUNSETIFF, IFF_TUN, IFF_NO_PI, CLONE_NEWNET = 0x400454CA, 0x1, 0x1000, 0x40000000


def open_device(namespace):
    with Path("/run/netns", namespace).open() as handle:
        if ctypes.CDLL(None).setns(handle.fileno(), CLONE_NEWNET) != 0:
            sys.exit(f"cannot enter {namespace}")
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", INTERFACE, IFF_TUN | IFF_NO_PI))
    return device


def carry(delay, first, second):
    other, packets = {first: second, second: first}, deque()
    while True:
        wait = max(0, packets[0][0] - time.monotonic()) if packets else None
        for device in select.select(list(other), [], [], wait)[0]:
            try:
                for _ in range(64):
                    packet = os.read(device, 1 << 16)
                    packets.append((time.monotonic() + delay, other[device], packet))
            except BlockingIOError:
                pass
        while packets and packets[0][0] <= time.monotonic():
            try:
                os.write(*packets.popleft()[1:])
            except OSError:
                continue  # That end is not up yet.


if __name__ == "__main__":
    devices = [open_device(namespace) for namespace in sys.argv[2:]]
    print("ready", flush=True)
    carry(float(sys.argv[1]), *devices)
