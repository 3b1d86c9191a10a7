from dataclasses import dataclass

from rocm_accel.routing.samples import Case, Sample
from rocm_accel.routing.tolerance import epsilon
from rocm_accel.running.binding import run_on
from tests.toy_op.api import Call


@dataclass(frozen=True)
class Rows(Case):
    width: int

    def sample(self, inputs, tokens):
        call = Call(inputs.random(2, tokens, self.width))
        return Sample.of(call, ["input"], run_on, lambda call: call.x.square(), 2 * epsilon(inputs.dtype))


CASES = {"narrow": Rows(8), "wide": Rows(16)}


def timed(model):
    return {"hidden": Rows(model.hidden)}


def trial(backend, kind, inputs):
    yield Rows(kind.width).sample(inputs, 5)
