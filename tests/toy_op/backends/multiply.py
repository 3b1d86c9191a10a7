from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.routing.backend import Backend, Limits
from tests.toy_op import OP
from tests.toy_op.api import reference


class Multiply(Backend):
    limits = Limits(UP_TO_DOUBLE)
    reference = staticmethod(reference)

    def refusals(self, kind, baseline):
        return self.limits.broken_by(kind)

    def bind_forward(self, call, wanted):
        return lambda x: (x * x,)

    def bind_backward(self, call, grads, wanted):
        return lambda grad, x: (2 * x * grad,)


class Narrow(Multiply):
    limits = Limits(UP_TO_DOUBLE, OP.select("wide"))
