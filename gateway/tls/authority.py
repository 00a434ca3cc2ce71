"""The deployment's certificate authority, which signs what guests are shown for each host."""

import os
import ssl
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gateway.policy.names import Address

_PEM = serialization.Encoding.PEM
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


class Authority:
    def __init__(self, bundle: bytes) -> None:
        """`bundle` is the private key and the certificate, as PEM."""
        key = serialization.load_pem_private_key(bundle, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("the authority's key is not an elliptic-curve key")
        self.bundle = bundle
        self._key = key
        self._certificate = x509.load_pem_x509_certificate(bundle)
        self.certificate_pem = self._certificate.public_bytes(_PEM).decode()
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self._contexts = lru_cache(maxsize=512)(self._context)

    @classmethod
    def generate(cls) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        name = _name(f"snapbox egress {os.urandom(4).hex()}")
        certificate = (
            _builder(name, name, key, days=7300)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_SIGNS_CERTIFICATES, critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls(_private_pem(key) + certificate.public_bytes(_PEM))

    def issue(self, *hosts: str | Address) -> bytes:
        """A key and a certificate for the hosts, as PEM."""
        names = [x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host) for host in hosts]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _builder(_name(str(hosts[0])[-64:]), self._certificate.subject, self._leaf_key, days=30)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return _private_pem(self._leaf_key) + certificate.public_bytes(_PEM)

    def context(self, host: str | Address, *, x25519: bool = False) -> ssl.SSLContext:
        return self._contexts(host, x25519, date.today())

    def _context(self, host: str | Address, x25519: bool, _day: date) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"])
        # Other key exchanges take at least ten times as long, on the event loop. Every client has P-256.
        context.set_ecdh_curve("prime256v1")
        if x25519:  # It spares the client a second hello. Debian 12's Python cannot choose it.
            with suppress(ssl.SSLError):
                context.set_ecdh_curve("X25519")
        context.options |= ssl.OP_NO_RENEGOTIATION
        # Tickets would save nothing on this short hop, and trip clients that read and write on two threads.
        context.num_tickets = 0
        # `ssl` loads keys only from a path, so give it a file that exists only in memory.
        with open(os.memfd_create("leaf"), "wb", buffering=0) as file:
            file.write(self.issue(host))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, *, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=7),
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
