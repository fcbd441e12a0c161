"""The first process of a sandbox: `sandbox_launcher.py DESCRIPTOR NUM_CELLS COMMAND...`.

It listens at a cell's default port and those after it, sends the sockets out through the descriptor, and runs
the command.
"""

import os
import socket
import subprocess
import sys

if __name__ == "__main__":
    descriptor, num_cells, *command = sys.argv[1:]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    listeners = [socket.create_server(("127.0.0.1", 8000 + index)) for index in range(int(num_cells))]
    with socket.socket(fileno=int(descriptor)) as outside:
        socket.send_fds(outside, [b"."], [each.fileno() for each in listeners])
    os.execvp(command[0], command)
