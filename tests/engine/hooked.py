"""A backend that lets a test act just before a chosen request."""


class Hooked:
    def __init__(self, backend):
        self._backend = backend
        self.location = backend.location
        self.remote = backend.remote
        self.requests = []
        self.always = None
        self._hooks = []

    def before(self, verb, prefix, action, skip=0):
        """Run `action()` once, before the first matching request after `skip` of them."""
        self._hooks.append([verb, prefix, action, skip])

    @property
    def fired(self):
        return not self._hooks

    def __getattr__(self, method):
        verb = method.removesuffix("_versioned")

        def request(name, *arguments):
            self.requests.append((verb, name))
            if self.always:
                self.always(verb, name)
            for hook in list(self._hooks):
                if hook[0] in (verb, "*") and name.startswith(hook[1]):
                    hook[3] -= 1
                    if hook[3] < 0:
                        self._hooks.remove(hook)
                        hook[2]()
            return getattr(self._backend, method)(name, *arguments)

        return request
