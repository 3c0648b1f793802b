"""Small models and faulty backends for checks that run in this process."""

from torch import nn

from pytest_e2e_accuracy import api
from pytest_e2e_accuracy.checker.model.instance import seed_everything


class Model(nn.Module):
    """`function(self, *inputs)`, with a linear layer and any other members."""

    def __init__(self, function, width=24, **members):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(width, width)
        for name, member in members.items():
            if isinstance(member, nn.Module | nn.Parameter):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def plain(model, x):
    return model.linear(x).tanh()


def corrupting(change, from_call=1):
    """A backend that passes its graph's first result through `change`."""

    def backend(graph, example_inputs):
        calls = []

        def run(*args):
            calls.append(None)
            first, *rest = graph(*args)
            return (change(first) if len(calls) >= from_call else first, *rest)

        return run

    return backend


def check(module, *inputs, backend="eager", mode="inference", dtype="float32", **settings):
    seed_everything(0)
    arguments = {"backend": backend, "mode": mode, "dtype": dtype, "device": "cpu", **settings}
    return api.check(module, inputs, **arguments).attempt


def finding(attempt, key):
    return next(finding for finding in attempt.findings if finding.key == key)
