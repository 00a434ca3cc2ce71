"""Carries one admitted request to its server and the response back, a piece at a time."""

import asyncio
from contextlib import suppress

import h11

from gateway.errors import Refused, Unreachable
from gateway.http import messages
from gateway.http.messages import Fields
from gateway.http.websocket import FrameScrubber
from gateway.net.stream import Stream, relay
from gateway.secrets.scrub import Inflater, Scrubber

_EVENTS_A_TURN = 64
_END = h11.EndOfMessage()
_SWITCH = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_WIDE_CHARSETS = (b"utf-16", b"utf-32", b"utf-7", b"ucs-2", b"ucs-4")


class Peer:
    """A stream and its HTTP state. What is queued goes out in one write."""

    def __init__(self, stream: Stream, http: h11.Connection) -> None:
        self.stream = stream
        self.http = http
        self._queued: list[bytes] = []
        self._events = 0

    def queue(self, event: h11.Event) -> None:
        self._queued += self.http.send_with_data_passthrough(event) or ()

    async def flush(self) -> None:
        if self._queued:
            data, self._queued = b"".join(self._queued), []
            await self.stream.write(data)

    async def next_event(self, sink: "Peer") -> object:
        """Flushes `sink` before it waits, so nothing that has arrived is kept back."""
        # A buffer full of one-byte chunks must not keep the loop from other sandboxes.
        self._events += 1
        if not self._events % _EVENTS_A_TURN:
            await asyncio.sleep(0)
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await sink.flush()
            self.http.receive_data(await self.stream.read())
        return event

    @property
    def done(self) -> bool:
        return self.http.our_state is h11.DONE and self.http.their_state is h11.DONE

    def next_cycle(self) -> bool:
        if not self.done or self.http.trailing_data[0]:
            return False
        self.http.start_next_cycle()
        return True


class Exchange:
    def __init__(self, guest: Peer, server: Peer, scrubber: Scrubber | None, *, reused: bool) -> None:
        self._guest = guest
        self._server = server
        self._scrubber = scrubber
        self._reused = reused
        self._bad_body: Refused | None = None

    async def run(self, head: h11.Request, fields: Fields) -> None:
        framing = messages.body_framing(head)
        has_body = any(value.strip(b"0") for _, value in framing)
        if has_body:
            if head.method in (b"GET", b"HEAD", b"OPTIONS"):
                # A server that ignores such a body would read it as a further, unchecked request.
                framing.append((b"Connection", b"close"))
        elif head.method == b"GET" and messages.field(head, b"upgrade").lower() == b"websocket":
            # Any other upgrade, such as h2c, would carry requests that no rule has seen.
            framing += _SWITCH
        self._server.queue(h11.Request(method=head.method, target=head.target, headers=fields + framing))
        if self._guest.http.they_are_waiting_for_100_continue:
            self._guest.queue(h11.InformationalResponse(status_code=100, headers=[], reason=b"Continue"))
        upload = asyncio.create_task(self._upload()) if has_body else None
        try:
            if upload is None:
                await self._upload()
            await self._download()
        except (h11.ProtocolError, OSError) as error:
            if self._bad_body:
                raise self._bad_body from None
            if self._reused and self._server.stream.ended:
                # The server closed an idle connection as we used it. Clients know to retry on a bare close.
                raise ConnectionResetError from error
            # The error's own text may quote the server, and so a credential.
            raise Unreachable("the server hung up or did not speak HTTP") from None
        finally:
            if upload:
                upload.cancel()

    async def _upload(self) -> None:
        try:
            # If the server stops reading, its response may still say why.
            with suppress(OSError):
                while isinstance(event := await self._guest.next_event(self._server), h11.Data):
                    self._server.queue(event)
                # Trailers are dropped both ways: they are headers that come after the checks.
                self._server.queue(_END)
                await self._server.flush()
        except h11.ProtocolError:
            self._bad_body = messages.malformed("the body is not framed as its head says")
            self._server.stream.abort()

    async def _download(self) -> None:
        guest, server, scrubber = self._guest, self._server, self._scrubber
        while not isinstance(response := await server.next_event(guest), h11.Response):
            if not isinstance(response, h11.InformationalResponse):
                raise ConnectionResetError
            if response.status_code == 101:
                await self._switch(response)
                return
        inflater = _inflater_for(response) if scrubber else None
        fields = self._scrubbed(messages.response_fields(response, decoded=inflater is not None))
        reason = scrubber.whole(response.reason) if scrubber else response.reason
        guest.queue(h11.Response(status_code=response.status_code, headers=fields, reason=reason))
        while isinstance(event := await server.next_event(guest), h11.Data):
            if inflater is None:
                self._pass_on(event.data)
                continue
            for piece in inflater.feed(event.data):
                self._pass_on(piece)
                await guest.flush()
                await asyncio.sleep(0)
        if inflater:
            inflater.finish()
        if scrubber and (held := scrubber.finish()):
            guest.queue(h11.Data(held))
        guest.queue(_END)
        await guest.flush()

    def _pass_on(self, data: bytes) -> None:
        if data := self._scrubber.feed(data) if self._scrubber else data:
            self._guest.queue(h11.Data(data))

    def _scrubbed(self, fields: Fields) -> Fields:
        if self._scrubber is None:
            return fields
        # One search over the whole head, since nearly every head is clean.
        joined = b"\n".join(part for field in fields for part in field)
        if self._scrubber.whole(joined) == joined:
            return fields
        whole = self._scrubber.whole
        return [
            (whole(name), value if name.lower() == b"content-length" else whole(value))
            for name, value in fields
        ]

    async def _switch(self, response: h11.InformationalResponse) -> None:
        guest, server = self._guest, self._server
        if messages.field(response, b"upgrade").lower() != b"websocket":
            raise Unreachable("the server switched to a protocol other than WebSocket")
        fields = self._scrubbed(messages.response_fields(response)) + _SWITCH
        guest.queue(h11.InformationalResponse(status_code=101, headers=fields, reason=b"Switching Protocols"))
        await guest.flush()
        guest.stream.on_end = None
        inbound = FrameScrubber(self._scrubber).feed if self._scrubber else bytes
        # Both sides have left HTTP, so there is nobody to tell of a failure.
        with suppress(OSError):
            await guest.stream.write(inbound(server.http.trailing_data[0]))
            await server.stream.write(guest.http.trailing_data[0])
            await relay(guest.stream, server.stream, inbound)


def _inflater_for(response: h11.Response) -> Inflater | None:
    """Raises Unreachable for a body in which a credential could pass unseen."""
    if response.status_code == 206:
        raise Unreachable("the response is a range, which could hold part of a credential")
    if any(charset in messages.field(response, b"content-type").lower() for charset in _WIDE_CHARSETS):
        raise Unreachable("the response has a charset that the gateway cannot search for credentials")
    encoding = messages.field(response, b"content-encoding").lower()
    return None if encoding in (b"", b"identity") else Inflater(encoding)
