"""Usage: command_client.py ADDRESS EXECUTABLE [ARGUMENT ...]. See `command_server.py`."""

# The `socket` and `os` modules would double the start-up time.
import _socket
import marshal
import posix
import sys

connection = _socket.socket(_socket.AF_UNIX)
connection.connect(sys.argv[1])
descriptors = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in range(3))
connection.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
connection.sendall(marshal.dumps((sys.argv[2:], posix.getcwd(), posix.environ, posix.umask(0))))
exit_code = marshal.loads(connection.recv(64))
if exit_code < 0:
    posix.kill(posix.getpid(), -exit_code)
posix._exit(exit_code)
