"""Stands in for Ray, so that a fault can come at an exact moment. on_cluster.py uses Ray itself."""

import copy
import traceback
from concurrent.futures import Future


class StandInCluster:
    def __init__(self, cluster, monkeypatch):
        self.remotes = []
        monkeypatch.setattr(cluster, "Remote", lambda *arguments: Remote(self, *arguments))
        monkeypatch.setattr(cluster, "nodes", lambda: ["a", "b"])
        monkeypatch.setattr(cluster, "put", copy.deepcopy)
        monkeypatch.setattr(cluster, "get", lambda stored: stored)


class Remote:
    """Answers at once, unless it is paused, cut off or dead, or its state is an error."""

    def __init__(self, cluster, node, make, *arguments):
        self.node = node
        self.guest = None
        self.state = "up"
        self.waiting = []
        self._make = make
        self._arguments = copy.deepcopy(arguments)
        cluster.remotes.append(self)

    def __deepcopy__(self, memo):
        return self

    def call(self, method, *arguments):
        self.waiting.append((Future(), method, copy.deepcopy(arguments)))
        future = self.waiting[-1][0]
        self.become(self.state)
        return future

    def kill(self):
        self.become("dead")

    def become(self, state):
        from ray import exceptions

        self.state = state
        while self.waiting and state != "paused":
            future, method, arguments = self.waiting.pop(0)
            if state == "dead":
                future.set_exception(exceptions.ActorDiedError())
            elif isinstance(state, Exception):
                future.set_exception(state)
            elif state == "cut off":
                future.set_exception(exceptions.ActorUnavailableError("no route", None))
            else:
                try:
                    self.guest = self.guest or self._make(*self._arguments)
                    future.set_result(getattr(self.guest, method)(*arguments))
                except Exception as error:
                    # Without `ip`, Ray would open a socket towards a public address to find it.
                    report = traceback.format_exc()
                    failure = exceptions.RayTaskError(method, report, error, ip="127.0.0.1")
                    future.set_exception(failure.as_instanceof_cause())
