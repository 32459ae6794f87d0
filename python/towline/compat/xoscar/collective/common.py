"""The operators and environment variables of the collectives."""

from enum import IntEnum

import numpy as np

from .xoscar_pygloo import AllreduceAlgorithm, GlooDataType_t, ReduceOp

RANK_ADDRESS_ENV_KEY = "COLLECTIVE_RANK_ADDRESS"
RENDEZVOUS_MASTER_IP_ENV_KEY = "COLLECTIVE_MASTER_IP"
RENDEZVOUS_MASTER_PORT_ENV_KEY = "COLLECTIVE_MASTER_PORT"


class CollectiveReduceOp(IntEnum):
    """How elements are combined. The bit operations are for integers."""

    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
    BAND = 4
    BOR = 5
    BXOR = 6
    UNUSED = 7


class AllReduceAlgorithm(IntEnum):
    """Gloo's algorithms. towline chooses its own."""

    UNSPECIFIED = 0
    RING = 1
    BCUBE = 2


ReduceOpMappingGloo = {op: ReduceOp(op) for op in CollectiveReduceOp}
AllReduceAlgorithmMappingGloo = {each: AllreduceAlgorithm(each) for each in AllReduceAlgorithm}
TypeMappingGloo = {
    np.dtype(each.name.removeprefix("gloo").lower()).type: each for each in GlooDataType_t
}
