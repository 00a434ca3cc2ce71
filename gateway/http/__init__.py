"""HTTP/1.1, HTTP/2 and WebSocket: reads each request, and writes it anew to its server."""
