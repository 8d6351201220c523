"""Routes packets between TUN devices after a fixed delay, for kernels that have no netem.

Arguments: the seconds, and the number of devices. `portN` gets the packets for addresses that end in N + 1.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_LAST_OF_DESTINATION = 19  # in an IPv4 header


def main(delay: float, count: int) -> None:
    ports = [os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK) for _ in range(count)]
    for number, port in enumerate(ports):
        fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH22x", f"port{number}".encode(), _IFF_TUN_NO_PI))
    print("ready", flush=True)
    waiting: deque[tuple[float, bytes]] = deque()
    while True:
        time.sleep(0.001)  # so that packets are moved in batches
        readable, _, _ = select.select(ports, [], [], 0 if waiting else 0.1)
        now = time.monotonic()
        for port in readable:
            with suppress(OSError):  # it is empty, or not up yet
                while True:
                    waiting.append((now + delay, os.read(port, 2048)))
        while waiting and waiting[0][0] <= now:
            packet = waiting.popleft()[1]
            if packet[0] >> 4 == 4 and 0 < packet[_LAST_OF_DESTINATION] <= count:
                with suppress(OSError):
                    os.write(ports[packet[_LAST_OF_DESTINATION] - 1], packet)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
