"""Reads each HTTP request of a connection, decides on it, and writes it anew to the server."""

import asyncio
from contextlib import suppress

import h11

from gateway.errors import Refused, Unreachable
from gateway.gate import Admission, Gate
from gateway.http import messages
from gateway.http.exchange import Exchange, Peer
from gateway.http.messages import Fields
from gateway.net.stream import Stream
from gateway.opening import Opening, Protocol
from gateway.policy.decisions import Request
from gateway.policy.names import Address
from gateway.policy.rules import Action
from gateway.secrets.injection import inject, reveal_all
from gateway.secrets.scrub import Scrubber

IDLE_S = 120
_LINGER_S = 5
_RESPONSE_HEAD_BYTES = 262144


class Conversation:
    """One connection of a guest, which stays with one host and has at most one connection onwards."""

    def __init__(self, gate: Gate, guest: Stream, aimed: Request, opening: Opening) -> None:
        self._gate = gate
        self._aimed = aimed
        self._asked = aimed
        self._claimed = opening.host
        self._tls = opening.protocol is Protocol.TLS
        self._head_bytes = gate.shared.policy.limits.header_bytes
        self._guest = Peer(guest, h11.Connection(h11.SERVER, self._head_bytes))
        self._server: Peer | None = None
        self._address: Address | None = None

    async def run(self) -> None:
        if task := asyncio.current_task():
            self._guest.stream.on_end = task.cancel
        try:
            while (head := await self._next_head()) and await self._forward(head):
                self._guest.http.start_next_cycle()
                self._gate.carry(None)
                self._asked = self._aimed
                # Pipelined requests must not keep the loop from other sandboxes.
                if self._guest.http.trailing_data[0]:
                    await asyncio.sleep(0)
        except Refused as refusal:
            self._gate.record(self._asked, Action.DENY, refusal.rule, str(refusal))
            message = f'Egress rule "{refusal.rule}" refused {self._asked}: {refusal}'
            await self._end_with(refusal.status, message, refusal.rule)
        except Unreachable as error:
            self._gate.record(self._asked, Action.DENY, "upstream", str(error))
            await self._end_with(502, f"The egress gateway could not complete {self._asked}: {error}", None)
        finally:
            self._drop_server()

    async def _next_head(self) -> h11.Request | None:
        http = self._guest.http
        raw = bytearray(http.trailing_data[0])
        try:
            async with asyncio.timeout(IDLE_S):
                while (event := http.next_event()) is h11.NEED_DATA:
                    data = await self._guest.stream.read()
                    raw += data
                    http.receive_data(data)
        except TimeoutError:
            return None
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise messages.head_too_large(self._head_bytes) from None
            # What follows the colon quotes the guest's line, which does not belong in a log.
            raise messages.malformed(str(error).partition(":")[0]) from None
        if not isinstance(event, h11.Request):
            return None
        messages.check_framing(event, bytes(raw), self._head_bytes)
        return event

    async def _forward(self, head: h11.Request) -> bool:
        """Whether the guest's connection can carry another request."""
        gate = self._gate
        path, mark, query = head.target.decode().partition("?")
        methods = messages.methods(head)
        self._asked = self._aimed._replace(method=methods[0], path=path)
        host = self._checked_host(head)
        requests = [self._asked._replace(method=method) for method in methods]
        if self._server and not self._server.stream.idle:
            self._drop_server()
        for request in reversed(requests):
            admission = await gate.admit(request, mark + query, self._address)

        fields, scrubber, used = await self._with_credentials(head, requests)
        gate.record_allowed(admission.request, admission.decision, secrets=used)
        if admission.request.address != self._address:
            self._drop_server()
        reused = self._server is not None
        server = self._server or await self._dial(admission)
        exchange = Exchange(self._guest, server, scrubber, reused=reused)
        await exchange.run(head, [(b"Host", host), *fields])
        if not server.next_cycle():
            self._drop_server()
        return self._guest.done

    def _checked_host(self, head: h11.Request) -> bytes:
        """The Host to send on, in the form that was checked."""
        host, port = messages.authority(head)
        aimed = self._aimed
        if aimed.host and not self._claimed:
            missing = "a server name (SNI)" if self._tls else "a Host header that names it"
            raise Refused(403, "one host a connection", f"a connection to {aimed.host} needs {missing}")
        if host != (self._claimed or aimed.address) or port not in (None, aimed.port):
            opened = f"{self._claimed or aimed.address}:{aimed.port}"
            named = f"{host}:{port}" if port else host
            # A denial by address says more than the mismatch does.
            if aimed.host is None and (found := self._gate.decide(self._asked)).action is Action.DENY:
                raise Refused(403, found.rule, found.reason)
            raise Refused(
                421, "one host a connection", f"Host is {named}, but the connection is for {opened}"
            )
        return (f"{host}:{port}" if port else str(host)).encode()

    async def _with_credentials(
        self, head: h11.Request, requests: list[Request]
    ) -> tuple[Fields, Scrubber | None, list[str]]:
        gate, host = self._gate, self._aimed.host
        if host is None:
            return messages.request_fields(head, scrubbed=False), None, []
        headers = gate.options.headers_for(host)
        secrets = await reveal_all(headers, gate.shared.credentials)
        # A host can repeat a credential later, so even requests that carry none are scrubbed.
        literals = [literal for header in headers for literal in header.sensitive]
        values = gate.values_sent_to(
            host, [*literals, *(secret.value.strip() for secret in secrets.values())]
        )
        if (headers or values) and any(request.method in ("TRACE", "TRACK") for request in requests):
            raise Refused(405, "credentials", "TRACE would show the guest the headers that the gateway adds")
        fields = messages.request_fields(head, scrubbed=bool(values))
        used: list[str] = []
        if self._tls and headers:
            plain = fields
            for request in requests:
                fields, used = inject(plain, headers, secrets, gate.shared.policy, request)
        return fields, Scrubber(values) if values else None, used

    async def _dial(self, admission: Admission) -> Peer:
        verify_as = str(self._claimed or self._aimed.address) if self._tls else None
        self._address, stream = await self._gate.dial(admission, verify_as)
        self._server = Peer(stream, h11.Connection(h11.CLIENT, _RESPONSE_HEAD_BYTES))
        return self._server

    def _drop_server(self) -> None:
        if self._server:
            self._server.stream.abort()
        self._server = self._address = None

    async def _end_with(self, status: int, message: str, rule: str | None) -> None:
        self._drop_server()
        guest = self._guest
        if guest.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionAbortedError("the response had begun")
        response = messages.own_response(status, message, rule)
        if self._asked.method == "HEAD":
            response = response[: response.index(b"\r\n\r\n") + 4]
        await guest.stream.write(response)
        # Closing on an unread body would reset the connection before the guest has read why.
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while await guest.stream.read():
                    pass
