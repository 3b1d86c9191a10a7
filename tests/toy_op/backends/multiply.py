from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.routing.backend import Backend, Limits
from tests.toy_op import OP


class Multiply(Backend):
    limits = Limits(UP_TO_DOUBLE)

    def refusals(self, kind, baseline):
        return self.limits.broken_by(kind)

    def forward(self, call):
        return call.x * call.x

    def backward(self, call, grad):
        return 2 * call.x * grad


class Narrow(Multiply):
    limits = Limits(UP_TO_DOUBLE, OP.select("wide"))
