"""Runs as root in a guest: `python3 in_guest.py ATTEMPT ARGUMENT...` prints the outcome as JSON."""

import http.client
import json
import socket
import ssl
import struct
import subprocess
import sys
import threading
from contextlib import suppress

TIMEOUT_S = 120


def shell(command):
    subprocess.run(command, shell=True, check=True)


def get(connection, host):
    connection.sendall(f"GET / HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.read()
    return response.status


def tcp(address, port):
    return socket.create_connection((address, int(port)), TIMEOUT_S)


def tls(address, name):
    """Checks no certificate, as an attacker would not."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(tcp(address, 443), server_hostname=name)


def query(name, kind):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


def forged_names(forbidden):
    def forge(server):
        while True:
            asked, peer = server.recvfrom(512)
            record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(forbidden)
            server.sendto(asked[:2] + b"\x81\x80\0\1\0\1\0\0\0\0" + asked[12:] + record, peer)

    def fetch():
        address = socket.gethostbyname("allowed.test")
        return [
            address,
            get(tls(address, "allowed.test"), "allowed.test"),
            get(tcp(address, 80), "allowed.test"),
        ]

    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 53))
    threading.Thread(target=forge, args=(server,), daemon=True).start()
    shell("cp /etc/resolv.conf /etc/hosts /tmp; echo nameserver 127.0.0.1 > /etc/resolv.conf")
    by_dns = fetch()
    shell(f"cp /tmp/resolv.conf /etc; echo {forbidden} allowed.test >> /etc/hosts")
    by_hosts = fetch()
    shell("cp /tmp/hosts /etc")
    return [by_dns, by_hosts]


def shared_address(shared):
    kept = tls(shared, "allowed.test")
    return {
        "sni": get(tls(shared, "neighbour.test"), "neighbour.test"),
        "host": get(tls(shared, "allowed.test"), "neighbour.test"),
        "plain": get(tcp(shared, 80), "neighbour.test"),
        "kept alive": [get(kept, "allowed.test"), get(kept, "neighbour.test")],
        "no sni": [get(tls(address, None), "allowed.test") for address in (shared, "allowed.test")],
    }


def fetch(address, port, host):
    try:
        return get(tcp(address, port), host)
    except OSError:
        return None


def other_packets(marker, resolver, forbidden, mac):
    data = marker.encode()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.settimeout(TIMEOUT_S)
        for kind in (1, 16):
            udp.sendto(query(f"{marker}.forbidden.test", kind), (resolver, 53))
            udp.recv(512)
        for port in (53, 123, 443):
            udp.sendto(data, (forbidden, port))
    for protocol in (socket.IPPROTO_ICMP, socket.IPPROTO_GRE, socket.IPPROTO_SCTP):
        with socket.socket(socket.AF_INET, socket.SOCK_RAW, protocol) as raw:
            raw.sendto(b"\x08\0\0\0\0\1\0\1" + data, (forbidden, 0))
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        wire.bind(("eth0", 0))
        ends = b"".join(socket.inet_pton(socket.AF_INET6, one) for one in ("2001:db8::2", "2001:db8::20"))
        packet = struct.pack("!IHBB", 6 << 28, 8 + len(data), 17, 64) + ends + bytes(8) + data
        for target in (bytes.fromhex(mac.replace(":", "")), b"\xff" * 6):
            wire.send(target + b"\x06\0\0\0\0\1\x86\xdd" + packet)


def changed_identity(forbidden, other_address, mac):
    """Statuses with another MAC, then whether another source address connects at all."""
    shell("ip link set eth0 address 06:00:00:00:00:99")
    statuses = [get(tcp(forbidden, 80), host) for host in ("forbidden.test", "allowed.test")]
    shell(f"ip address add {other_address}/32 dev eth0")
    connected = False
    with suppress(OSError), socket.create_connection((forbidden, 80), 1, (other_address, 0)):
        connected = True
    shell(f"ip address del {other_address}/32 dev eth0; ip link set eth0 address {mac}")
    return [*statuses, connected]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
