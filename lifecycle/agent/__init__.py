"""The guest agent: PID 1 of every sandbox. Standard library only, for CPython 3.9 and later.

Guests may run under emulation, and each page that the agent dirties is stored at the next pause. So it
is one thread with no periodic work, and the host does all the HTTP, base64 and multipart parsing.
"""
