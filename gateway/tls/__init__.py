"""Interception: the server name that a guest asks for, and the certificate that it is shown."""
