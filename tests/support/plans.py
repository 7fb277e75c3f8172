"""A scripted model for forks and attempts, whose conversations all begin with the same words."""

import threading

from redea.testing.scripted import ScriptedModel, call


def sh(command):
    return call("bash", command=command)


class Plans(ScriptedModel):
    """Follows the plan that the model's name, or else the latest message that names one, is for.

    After a plan's last reply it says "Done." to everything.
    """

    def __init__(self, plans):
        super().__init__()
        self.plans, self.bodies, self._lock = plans, [], threading.Lock()

    @property
    def flags(self):
        return ["--model", self.name, "--base-url", self.url]

    def _answer(self, body):
        messages = body["messages"]
        said = [(n, str(x["content"])) for n, x in enumerate(messages) if x["role"] == "user"]
        named = [(n, name) for n, text in said for name in self.plans if name in text]
        start, name = named[-1] if named else (0, "")
        name = body["model"] if body["model"] in self.plans else name
        with self._lock:
            self.bodies.append(body)
            self._replies = [*self.plans.get(name, ()), *["Done."] * 20]
            return super()._answer({"messages": messages[start:]})


def serve(redea, plans):
    return redea.stack.enter_context(Plans(plans))
