"""HIP or CUDA graphs as a back end."""

from __future__ import annotations

import torch

from rocm_accel.libraries import graphs
from rocm_accel.libraries.hazard import Hazard
from rocm_accel.ops.decode.call import DecodeCall
from rocm_accel.ops.shared.precision import UP_TO_DOUBLE
from rocm_accel.reporting.reasons import Reason, unavailable
from rocm_accel.routing.backend import Candidate, Limits
from rocm_accel.routing.op import Baseline


class GraphDecode(Candidate[DecodeCall, DecodeCall]):
    limits = Limits(UP_TO_DOUBLE)

    def refusals(self, kind: DecodeCall, baseline: Baseline) -> list[Reason]:
        if not graphs.exist_on(kind.device):
            return [unavailable(f"needs a GPU, not {kind.device.type}")]
        return self.limits.broken_by(kind)

    def hazard(self, kind: DecodeCall) -> Hazard:
        """A capture that goes wrong can abort the process."""
        return Hazard("torch", (str(kind.dtype),), runs_kernels=True)

    def new_graph(self, device: torch.device) -> graphs.Graph:
        return graphs.Graph(device)
